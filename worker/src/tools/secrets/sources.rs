//! Which values of a configuration are secret.

use percent_encoding::percent_decode_str;
use secrecy::ExposeSecret;
use turno_config::action::{EmailConfig, EmailDelivery, Segment};
use turno_config::{Action, Config, McpServerConfig, Secret};
use url::Url;

/// The minimum length of a URL's path segment or query value that is treated as a token.
const MIN_URL_TOKEN_LENGTH: usize = 16;

/// Iterates over the secrets that tools use, each with the name of its table.
pub fn iter_tool_secrets(config: &Config) -> impl Iterator<Item = (String, &Secret)> {
    let tools = config.tools.iter().map(|(name, tool)| (format!("tools.{name}"), tool.action.list_secrets()));
    let servers = config.mcp.iter().map(|(name, server)| (format!("mcp.{name}"), server.list_secrets()));
    tools.chain(servers).flat_map(|(table, secrets)| secrets.into_iter().map(move |secret| (table.clone(), secret)))
}

/// Every secret of the configuration that this process can read, whichever role it is meant for.
pub fn list_configured_secrets(config: &Config) -> Vec<String> {
    let mut credentials = vec![&config.model.api_key];
    credentials.extend(config.users.values().filter_map(|user| user.token.as_ref()));
    credentials.extend(config.webhooks.values().map(|webhook| &webhook.secret));

    let mut others = vec![&config.model.base_url];
    others.extend(config.backend.cluster.iter().flat_map(|cluster| [&cluster.amqp_url, &cluster.redis_url]));
    others.extend(config.webhooks.values().map(|webhook| &webhook.url));
    others.extend(config.model.headers.values());
    others.extend(iter_tool_secrets(config).map(|(_, secret)| secret));

    // A credential that is written out in the file has no `${...}` to mark it, only its name.
    let mut named = Vec::from_iter(&config.model.headers);
    let mut values = Vec::new();
    for server in config.mcp.values() {
        named.extend(match server {
            McpServerConfig::Stdio(program) => &program.env,
            McpServerConfig::Http { headers, .. } => headers,
        });
    }
    for tool in config.tools.values() {
        match &tool.action {
            Action::Command(program) => named.extend(&program.env),
            Action::Email(EmailConfig { delivery: EmailDelivery::Smtp { oauth: Some(oauth), .. }, .. }) => {
                credentials.push(&oauth.client_secret);
            }
            Action::Http(http) => {
                credentials.extend(http.oauth.as_ref().map(|oauth| &oauth.client_secret));
                if let Some(Segment::Literal(url)) = http.url.as_segments().first() {
                    values.extend(extract_url_secrets(url).unwrap_or_default());
                }
                for (name, text) in &http.headers {
                    if let ([Segment::Literal(value)], true) = (text.as_segments(), is_credential_name(name)) {
                        values.push(strip_auth_scheme(value));
                    }
                }
            }
            _ => {}
        }
    }
    credentials.extend(named.into_iter().filter(|(name, _)| is_credential_name(name)).map(|(_, secret)| secret));

    values.extend(
        credentials.iter().flat_map(|secret| secret.resolve_text()).map(|text| strip_auth_scheme(text.expose_secret())),
    );
    values.extend(credentials.into_iter().chain(others).flat_map(extract_sensitive_parts));
    values
}

fn is_credential_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["authorization", "key", "token", "secret", "password"].iter().any(|word| name.ends_with(word))
}

fn strip_auth_scheme(credential: &str) -> String {
    ["Bearer ", "Basic "].iter().find_map(|scheme| credential.strip_prefix(scheme)).unwrap_or(credential).into()
}

pub fn extract_sensitive_parts(secret: &Secret) -> Vec<String> {
    let mut parts =
        secret.resolve_text().ok().and_then(|text| extract_url_secrets(text.expose_secret())).unwrap_or_default();
    for value in secret.resolve_references().unwrap_or_default() {
        let value = value.expose_secret();
        // Programs are often given these two, and their results are full of them.
        if !["HOME", "PATH"].iter().any(|name| std::env::var(name).is_ok_and(|public| public == value)) {
            parts.extend(extract_url_secrets(value).unwrap_or_else(|| vec![value.into(), strip_auth_scheme(value)]));
        }
    }
    parts
}

/// Returns the secret parts of the URL in `text`. The rest is not redacted, since results link to it.
fn extract_url_secrets(text: &str) -> Option<Vec<String>> {
    let url = Url::parse(text).ok().filter(Url::has_host)?;
    let decode_part = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let mut parts = Vec::new();
    if let Some(password) = url.password() {
        parts.push(format!("{}:{password}@", url.username()));
        // A short password that equals the user name, as in `guest:guest`, is an ordinary word and no real secret.
        if password != url.username() || password.len() >= MIN_URL_TOKEN_LENGTH {
            parts.extend([password.into(), decode_part(password)]);
        }
    }
    let segments = url.path().split('/').chain([url.username()]).filter(|_| url.scheme().starts_with("http"));
    // A token mixes digits with its letters, which the name of a long route does not.
    let is_token = |part: &str| part.len() >= MIN_URL_TOKEN_LENGTH && part.contains(|c: char| c.is_ascii_digit());
    parts.extend(segments.map(decode_part).filter(|segment| is_token(segment)));
    let query = url.query_pairs().filter(|(name, value)| is_credential_name(name) || is_token(value));
    parts.extend(query.map(|(_, value)| value.into_owned()));
    Some(parts)
}
