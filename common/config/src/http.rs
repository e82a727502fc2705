//! The settings that every outgoing HTTP client shares.

use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder};

/// The `User-Agent` of requests to the model API, HTTP tools and webhook receivers.
pub const USER_AGENT: &str = concat!("turno/", env!("CARGO_PKG_VERSION"));

/// Returns a builder whose client can use TLS and follows no redirects, since a redirect could send the request's
/// credentials to another host.
pub fn create_client_builder() -> ClientBuilder {
    install_tls_provider();
    Client::builder().redirect(Policy::none())
}

/// Installs `ring` as the process-wide rustls crypto provider, unless a provider is already installed.
pub fn install_tls_provider() {
    #[expect(deprecated, reason = "the other provider would add a large C library to the build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
