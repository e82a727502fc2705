//! Signing in and out.
//!
//! A session is a cookie signed with the store's key and the user's token. It is therefore valid on every dispatcher
//! and across restarts, until the token is rotated. The store lists only revoked sessions.

use crate::Dispatcher;
use crate::auth::Caller;
use crate::services::{Result, ServiceError};
use crate::transport::http::{DispatcherState, JsonBody};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use std::time::Duration;
use turno_core::keys;
use turno_store::{IndexRange, Write};
use turno_types::digest::Digest;

const LIFETIME: Duration = Duration::from_hours(7 * 24);

/// Browsers do not let another origin send a custom header without a CORS preflight.
const CSRF_HEADER: &str = "turno-dashboard";

/// The hex-encoded name of the user whom a page shows. All tabs share the cookie, so another may have signed in since.
pub const USER_HEADER: &str = "turno-user";

pub fn encode_name(name: &str) -> String {
    hex::encode(name)
}

struct Session {
    name: String,
    /// In microseconds. It also distinguishes the user's sessions.
    expires_at: i64,
}

#[derive(Deserialize)]
pub struct Credentials {
    token: String,
}

pub async fn create_session(
    dispatcher: DispatcherState,
    headers: HeaderMap,
    JsonBody(credentials): JsonBody<Credentials>,
) -> Result<impl IntoResponse> {
    reject_cross_site_request(&headers)?;
    let user = dispatcher
        .users
        .find_by_token(credentials.token.trim())
        .and_then(|caller| dispatcher.users.find_by_name(&caller.name));
    let (caller, token) =
        user.ok_or_else(|| ServiceError::Unauthenticated("the token is not that of any user".into()))?;
    let session = Session { name: caller.name, expires_at: (dispatcher.repository.now() + LIFETIME).0 };
    Ok(set_cookie(&dispatcher, &headers, &session.to_signed_cookie(&dispatcher, token), LIFETIME))
}

pub async fn revoke_session(dispatcher: DispatcherState, headers: HeaderMap) -> Result<impl IntoResponse> {
    if let Some((session, _)) = Session::from_headers(&dispatcher, &headers) {
        let expired = dispatcher
            .repository
            .scan_index(
                IndexRange::from_index(keys::REVOKED_SESSIONS)
                    .end_before(&dispatcher.repository.now().0.to_be_bytes())
                    .scan_first(100),
            )
            .await?;
        let removals = expired
            .iter()
            .map(|member| Write::Remove { index: keys::REVOKED_SESSIONS.into(), member: member.to_vec() });
        dispatcher
            .repository
            .apply_writes(
                removals
                    .chain([Write::Insert { index: keys::REVOKED_SESSIONS.into(), member: session.to_index_member() }])
                    .collect(),
            )
            .await?;
    }
    Ok(set_cookie(&dispatcher, &headers, "", Duration::ZERO))
}

/// Middleware that authenticates the script's requests.
pub async fn require_session(dispatcher: DispatcherState, mut request: Request, next: Next) -> Result<Response> {
    if !request.method().is_safe() {
        reject_cross_site_request(request.headers())?;
    }
    let session_ended = || ServiceError::Unauthenticated("your session has ended; sign in again".into());
    let caller = authenticate_session(&dispatcher, request.headers()).await?.ok_or_else(session_ended)?;
    if request.headers().get(USER_HEADER).is_some_and(|page_user| *page_user != encode_name(&caller.name)) {
        let message = format!("nothing was changed: this browser is now signed in as {}; reload the page", caller.name);
        return Err(ServiceError::Conflict(message));
    }
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

pub async fn authenticate_session(dispatcher: &Dispatcher, headers: &HeaderMap) -> Result<Option<Caller>> {
    let Some((session, caller)) = Session::from_headers(dispatcher, headers) else { return Ok(None) };
    let revocations = dispatcher
        .repository
        .scan_index(IndexRange::from_prefix(keys::REVOKED_SESSIONS, &session.to_index_member()).scan_first(1))
        .await?;
    Ok(revocations.is_empty().then_some(caller))
}

/// Whether the request has an authentic, unexpired cookie. Unlike [`authenticate_session`], it ignores revocations.
pub fn has_session(dispatcher: &Dispatcher, headers: &HeaderMap) -> bool {
    Session::from_headers(dispatcher, headers).is_some()
}

impl Session {
    fn from_headers(dispatcher: &Dispatcher, headers: &HeaderMap) -> Option<(Self, Caller)> {
        let prefix = get_cookie_name(dispatcher) + "=";
        // Another program on this host may have set a cookie that is not ASCII.
        let mut cookies =
            headers.get_all(header::COOKIE).iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        let cookie_value = cookies.find_map(|cookie| cookie.trim_ascii().strip_prefix(prefix.as_bytes()))?;
        let mut parts = str::from_utf8(cookie_value).ok()?.split('.');
        let name = String::from_utf8(hex::decode(parts.next()?).ok()?).ok()?;
        let session = Self { name, expires_at: parts.next()?.parse().ok()? };
        let (caller, token) = dispatcher.users.find_by_name(&session.name)?;
        // Compares digests, so that the timing reveals nothing about the signature.
        let is_authentic = Digest::from_parts(&[session.to_signed_cookie(dispatcher, token).as_bytes()])
            == Digest::from_parts(&[cookie_value]);
        (is_authentic && session.expires_at > dispatcher.repository.now().0).then_some((session, caller))
    }

    fn to_signed_cookie(&self, dispatcher: &Dispatcher, token: Digest) -> String {
        let claim = format!("{}.{}", encode_name(&self.name), self.expires_at);
        format!("{claim}.{}", dispatcher.repository.hasher.hash_parts(&["session", &claim, &token.to_string()]))
    }

    fn to_index_member(&self) -> Vec<u8> {
        [&self.expires_at.to_be_bytes(), self.name.as_bytes(), &[0]].concat()
    }
}

/// Cookies are not scoped by port, so the name is derived from the store.
fn get_cookie_name(dispatcher: &Dispatcher) -> String {
    format!("turno-{:.8}", dispatcher.repository.hasher.hash_parts(&["cookie"]))
}

fn set_cookie(
    dispatcher: &Dispatcher,
    request: &HeaderMap,
    value: &str,
    max_age: Duration,
) -> impl IntoResponse + use<> {
    // TLS terminates at a proxy, so the scheme is taken from `Origin`.
    let is_tls = request.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https://"));
    let name = get_cookie_name(dispatcher);
    let seconds = max_age.as_secs();
    let secure = if is_tls { "; Secure" } else { "" };
    let cookie = format!("{name}={value}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{secure}");
    (StatusCode::NO_CONTENT, [(header::SET_COOKIE, cookie)])
}

/// `SameSite` alone would trust every other port and subdomain.
fn reject_cross_site_request(headers: &HeaderMap) -> Result<()> {
    if headers.contains_key(CSRF_HEADER) && headers.get("sec-fetch-site").is_none_or(|site| site == "same-origin") {
        return Ok(());
    }
    Err(ServiceError::Forbidden(
        "only the dashboard's own pages may send this; other programs use /v1 with a token".into(),
    ))
}
