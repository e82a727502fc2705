//! The `http` key of a tool.

use super::error::ActionError;
use super::{JsonTemplate, Segment, TextTemplate};
use crate::Secret;
use crate::rules::Rule;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpConfig {
    /// Templates are allowed in the path and the query, never in the host.
    pub url: TextTemplate,
    #[serde(default)]
    pub method: HttpMethod,
    #[serde(default)]
    pub headers: IndexMap<String, TextTemplate>,
    /// Query parameters. A list repeats the parameter, and null omits it.
    #[serde(default)]
    pub query: IndexMap<String, JsonTemplate>,
    /// The body, in place of the input itself.
    pub json: Option<JsonTemplate>,
    /// A form for the body, with values as in `query`.
    pub form: Option<IndexMap<String, JsonTemplate>>,
    pub oauth: Option<OAuthConfig>,
    /// A 2xx response is a failure if this holds for its `output` and `status`. It replaces the default, which checks
    /// `errors`, `ok` and `success`.
    pub error_when: Option<Rule>,
    /// The request had no effect and is sent again if this holds for the response's `output` and `status`.
    pub retry_when: Option<Rule>,
}

/// The method, converted to upper case. `POST` by default.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(from = "String")]
#[schemars(with = "String")]
pub struct HttpMethod(pub String);

impl From<String> for HttpMethod {
    fn from(name: String) -> Self {
        Self(name.to_ascii_uppercase())
    }
}

impl Default for HttpMethod {
    fn default() -> Self {
        Self("POST".into())
    }
}

/// The client credentials grant of OAuth 2.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuthConfig {
    pub token_url: Secret,
    pub client_id: Secret,
    pub client_secret: Secret,
    pub scope: Option<String>,
    pub audience: Option<String>,
    #[serde(default)]
    pub client_auth: ClientAuth,
}

/// Where the token request carries the client's id and secret.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ClientAuth {
    #[default]
    Basic,
    Body,
}

impl OAuthConfig {
    pub(super) fn list_secrets(&self) -> [&Secret; 3] {
        [&self.token_url, &self.client_id, &self.client_secret]
    }
}

impl HttpConfig {
    pub(super) fn into_validated(self) -> Result<Self, ActionError> {
        if self.json.is_some() && self.form.is_some() {
            return Err(ActionError::MultipleBodies);
        }
        if self.oauth.is_some() && self.headers.keys().any(|name| name.eq_ignore_ascii_case("authorization")) {
            return Err(ActionError::DuplicateAuthorization);
        }
        Ok(self)
    }

    pub(super) fn list_secrets(&self) -> Vec<&Secret> {
        let json_templates = self.query.values().chain(&self.json).chain(self.form.iter().flat_map(IndexMap::values));
        let text_templates =
            self.headers.values().chain([&self.url]).chain(json_templates.flat_map(JsonTemplate::list_text_templates));
        let oauth = self.oauth.iter().flat_map(OAuthConfig::list_secrets);
        text_templates.flat_map(TextTemplate::as_segments).filter_map(Segment::as_secret).chain(oauth).collect()
    }
}
