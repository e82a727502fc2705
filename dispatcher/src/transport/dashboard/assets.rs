//! The dashboard's scripts, style sheets and icon, embedded in the binary.

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use std::sync::LazyLock;
use turno_types::digest::Digest;

macro_rules! embed_assets {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("assets/", $name)))),*] };
}

/// File names and contents.
const ASSETS: &[(&str, &str)] = embed_assets![
    "activation.js",
    "batches.css",
    "bulk.js",
    "decision.js",
    "dialogs.js",
    "dom.js",
    "edit.js",
    "filters.js",
    "format.js",
    "forms.js",
    "fragment.js",
    "history.js",
    "http.js",
    "inbox.js",
    "keyboard.js",
    "monitoring.css",
    "morph.js",
    "page.js",
    "polling.js",
    "session.js",
    "stream.js",
    "timestamps.js",
    "toast.js",
    "turno.css",
    "turno.js",
    "turno.svg",
    "upload.js",
];

/// A digest of all assets. It is a path segment, so a module's relative imports are versioned too.
static VERSION: LazyLock<String> = LazyLock::new(|| {
    let contents: Vec<&[u8]> = ASSETS.iter().map(|(_, content)| content.as_bytes()).collect();
    Digest::from_parts(&contents).to_short_hex()
});

pub fn get_url(name: &str) -> String {
    format!("/assets/{}/{name}", *VERSION)
}

/// The URLs of the assets whose names end with `extension`.
pub fn list_urls(extension: &str) -> impl Iterator<Item = String> {
    ASSETS.iter().filter(move |(name, _)| name.ends_with(extension)).map(|(name, _)| get_url(name))
}

pub async fn serve_asset(Path((version, name)): Path<(String, String)>) -> Response {
    let Some((_, content)) = ASSETS.iter().find(|(asset_name, _)| *asset_name == name) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let content_type = match name.rsplit_once('.') {
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "js")) => "text/javascript; charset=utf-8",
        _ => "image/svg+xml",
    };
    // During a rolling upgrade, a page from one release can request its assets from another.
    let cache_control = if version == *VERSION { "max-age=31536000, immutable" } else { "no-store" };
    ([(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, cache_control)], *content).into_response()
}
