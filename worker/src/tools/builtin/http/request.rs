//! Renders an HTTP request. Each template value is escaped for its position.

use crate::redaction::URL_ESCAPE_SET;
use crate::tools::call::CallContext;
use crate::tools::secrets::SecretRegistry;
use indexmap::IndexMap;
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Method, Request, RequestBuilder};
use secrecy::ExposeSecret;
use turno_config::action::{HttpConfig, JsonTemplate, Segment, TextTemplate};
use turno_config::rules::Scope;
use turno_types::json::Json;
use turno_types::tool::{ToolError, ToolErrorKind};
use url::Url;

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// Marks an empty value until it is known whether it is in the path. No escaped value contains it.
const EMPTY_PLACEHOLDER: &str = "\0";

/// The parts of a request that are the same for every call of a tool.
pub struct HttpRequestTemplate {
    http: HttpConfig,
    method: Method,
    /// The parsed URL, if it has no secret and no template.
    url: Option<Url>,
    fixed_headers: HeaderMap,
    templated_headers: Vec<(HeaderName, TextTemplate)>,
    input: InputLocation,
}

/// Where the input is sent if the configuration has no template for it.
#[derive(PartialEq)]
enum InputLocation {
    Body,
    Query,
    Omitted,
}

impl HttpRequestTemplate {
    pub fn new(http: &HttpConfig, secrets: &SecretRegistry) -> Result<Self, ToolError> {
        let build_method_error =
            |_| ToolErrorKind::Rejected.with_message(format!("{:?} is not an HTTP method", http.method.0));
        let method: Method = http.method.0.parse().map_err(build_method_error)?;
        let segments = http.url.as_segments();
        let url = parse_url(&render_url_prefix(segments, secrets)?)?;

        let has_url_parameters =
            !http.query.is_empty() || segments.iter().any(|segment| matches!(segment, Segment::Template(_)));
        let input = match method {
            _ if http.json.is_some() || http.form.is_some() => InputLocation::Omitted,
            Method::GET | Method::HEAD | Method::DELETE if has_url_parameters => InputLocation::Omitted,
            Method::GET | Method::HEAD => InputLocation::Query,
            _ => InputLocation::Body,
        };

        let mut fixed_headers = HeaderMap::new();
        let mut templated_headers = Vec::new();
        if http.json.is_some() || input == InputLocation::Body {
            fixed_headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        for (name, text) in &http.headers {
            let name = parse_header_name(name)?;
            match text.as_segments() {
                [Segment::Literal(value)] => _ = fixed_headers.insert(&name, parse_header_value(&name, value)?),
                _ => templated_headers.push((name, text.clone())),
            }
        }
        let url = matches!(segments, [Segment::Literal(_)]).then_some(url);
        Ok(Self { http: http.clone(), method, url, fixed_headers, templated_headers, input })
    }

    pub fn build_request(
        &self,
        client: &Client,
        call: &CallContext,
        secrets: &SecretRegistry,
    ) -> Result<Request, ToolError> {
        let renderer = TemplateRenderer { scope: &call.scope, secrets };
        let mut url = self.url.clone().map_or_else(|| renderer.render_url(&self.http.url), Ok)?;
        let query = flatten_pairs(if self.input == InputLocation::Query {
            call.parse_input()?
        } else {
            renderer.render_table(&self.http.query)?
        });
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }

        let mut headers = self.fixed_headers.clone();
        headers.entry(IDEMPOTENCY_KEY).or_insert(parse_header_value(&IDEMPOTENCY_KEY, &call.idempotency_key)?);
        headers.entry(TRACEPARENT).or_insert(parse_header_value(&TRACEPARENT, &call.traceparent)?);
        for (name, text) in &self.templated_headers {
            headers.insert(name, parse_header_value(name, &renderer.render_text(text)?)?);
        }

        let request = self.with_body(client.request(self.method.clone(), url).headers(headers), &renderer)?;
        request.build().map_err(|error| super::client::classify_transport_error(&error.without_url()))
    }

    fn with_body(&self, request: RequestBuilder, renderer: &TemplateRenderer) -> Result<RequestBuilder, ToolError> {
        Ok(match (&self.http.json, &self.http.form) {
            (Some(json), _) => request.body(renderer.render_json(json)?.as_str().to_owned()),
            (_, Some(form)) => request.form(&flatten_pairs(renderer.render_table(form)?)),
            _ if self.input == InputLocation::Body => request.body(renderer.scope.input.as_str().to_owned()),
            _ => request,
        })
    }
}

struct TemplateRenderer<'a> {
    scope: &'a Scope,
    secrets: &'a SecretRegistry,
}

impl TemplateRenderer<'_> {
    fn render_url(&self, url: &TextTemplate) -> Result<Url, ToolError> {
        let mut text = render_url_prefix(url.as_segments(), self.secrets)?;
        let start = text.len();
        let escape = |value: &str| {
            if value.is_empty() {
                EMPTY_PLACEHOLDER.into()
            } else {
                utf8_percent_encode(value, URL_ESCAPE_SET).to_string()
            }
        };
        for segment in url.as_segments().iter().skip_while(|segment| !matches!(segment, Segment::Template(_))) {
            text += &match segment {
                Segment::Template(template) => {
                    template.render_escaped(self.scope, escape).map_err(build_render_error)?
                }
                other => self.render_segment(other)?,
            };
        }
        // Check the path as a proxy may see it, which decodes `..%2F` and drops `;x` before it resolves the path.
        let path = text.get(start..text.find('?').unwrap_or(text.len())).unwrap_or_default();
        let path = percent_decode_str(path).decode_utf8_lossy();
        let is_dot_segment = |segment: &str| matches!(segment.split(';').next(), Some("." | ".."));
        if path.contains(EMPTY_PLACEHOLDER) || path.split(['/', '\\']).any(is_dot_segment) {
            return Err(build_render_error("a value in the URL's path is empty, or is a dot segment such as `..`"));
        }
        parse_url(&text.replace(EMPTY_PLACEHOLDER, ""))
    }

    fn render_text(&self, text: &TextTemplate) -> Result<String, ToolError> {
        text.as_segments().iter().map(|segment| self.render_segment(segment)).collect()
    }

    fn render_segment(&self, segment: &Segment) -> Result<String, ToolError> {
        match segment {
            Segment::Literal(text) => Ok(text.clone()),
            Segment::Secret(secret) => Ok(self.secrets.resolve_secret(secret)?.expose_secret().into()),
            Segment::Template(template) => template.render_text(self.scope).map_err(build_render_error),
        }
    }

    fn render_json(&self, template: &JsonTemplate) -> Result<Json, ToolError> {
        Ok(match template {
            JsonTemplate::Literal(value) => Json::from_value(value),
            JsonTemplate::Text(text) => match text.as_segments() {
                [Segment::Template(template)] => template.render_json(self.scope).map_err(build_render_error)?,
                _ => Json::from_value(&self.render_text(text)?),
            },
            JsonTemplate::Array(items) => {
                Json::from_value(&items.iter().map(|item| self.render_json(item)).collect::<Result<Vec<_>, _>>()?)
            }
            JsonTemplate::Object(table) => Json::from_value(&self.render_table(table)?),
        })
    }

    fn render_table(&self, table: &IndexMap<String, JsonTemplate>) -> Result<IndexMap<String, Json>, ToolError> {
        table.iter().map(|(name, template)| Ok((name.clone(), self.render_json(template)?))).collect()
    }
}

/// Renders the URL up to its first template, which must come after the host.
fn render_url_prefix(segments: &[Segment], secrets: &SecretRegistry) -> Result<String, ToolError> {
    let mut text = String::new();
    for segment in segments {
        match segment {
            Segment::Literal(literal) => text += literal,
            Segment::Secret(secret) => text += secrets.resolve_secret(secret)?.expose_secret(),
            Segment::Template(_) => {
                let after_scheme = text.split_once("://").map_or("", |(_, rest)| rest.trim_start_matches(['/', '\\']));
                if after_scheme.contains(['/', '?']) {
                    break;
                }
                return Err(
                    ToolErrorKind::Rejected.with_message("a template in `url` could choose the host; put it after a /")
                );
            }
        }
    }
    Ok(text)
}

pub fn parse_url(url: &str) -> Result<Url, ToolError> {
    let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| ToolErrorKind::Rejected.with_message("the URL is malformed; write it as https://HOST/PATH"))
}

pub fn parse_header_name(name: &str) -> Result<HeaderName, ToolError> {
    name.parse().map_err(|_| ToolErrorKind::Rejected.with_message(format!("{name:?} is not a header name")))
}

pub fn parse_header_value(name: &HeaderName, value: &str) -> Result<HeaderValue, ToolError> {
    let build_error = |_| {
        ToolErrorKind::Rejected
            .with_message(format!("the header {name} cannot hold a line break or a control character"))
    };
    HeaderValue::from_bytes(value.as_bytes()).map_err(build_error)
}

/// For a query or a form: `tag=a&tag=b` from a list, `meta[key]=a` from an object, and nothing from null.
fn flatten_pairs(table: IndexMap<String, Json>) -> Vec<(String, String)> {
    let mut pairs = Vec::new();
    let mut stack = Vec::from_iter(table.into_iter().rev());
    while let Some((name, value)) = stack.pop() {
        match value.as_str().as_bytes() {
            b"null" => {}
            [b'[', ..] => {
                let items: Vec<Json> = value.parse().unwrap_or_default();
                let name_item = |(index, item): (usize, Json)| {
                    (
                        if item.as_str().starts_with(['[', '{']) { format!("{name}[{index}]") } else { name.clone() },
                        item,
                    )
                };
                stack.extend(items.into_iter().enumerate().map(name_item).rev());
            }
            [b'{', ..] => {
                let members: IndexMap<String, Json> = value.parse().unwrap_or_default();
                stack.extend(members.into_iter().map(|(key, member)| (format!("{name}[{key}]"), member)).rev());
            }
            _ => pairs.push((name, value.parse().unwrap_or_else(|_| value.as_str().into()))),
        }
    }
    pairs
}

fn build_render_error(reason: impl std::fmt::Display) -> ToolError {
    ToolErrorKind::Rejected.with_message(format!("the request cannot be made from this input: {reason}"))
}
