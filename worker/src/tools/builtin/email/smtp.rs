//! An SMTP client that sends one command at a time, so that only a connection lost after the content has an unknown
//! outcome.

use crate::tools::builtin::http::client::HttpClients;
use crate::tools::builtin::http::oauth::{AccessToken, TokenCache};
use crate::tools::call::{CallContext, format_error_chain};
use crate::tools::error::SetupError;
use crate::tools::pending_connections::PendingConnections;
use crate::tools::secrets::SecretRegistry;
use lettre::Message;
use lettre::transport::smtp::authentication::{Credentials, DEFAULT_MECHANISMS, Mechanism};
use lettre::transport::smtp::client::{AsyncSmtpConnection, Certificate, TlsParameters};
use lettre::transport::smtp::commands::{Data, Mail, Rcpt};
use lettre::transport::smtp::extension::{ClientId, MailParameter};
use lettre::transport::smtp::{Error, SMTP_PORT, SUBMISSION_PORT, SUBMISSIONS_PORT};
use percent_encoding::percent_decode_str;
use secrecy::ExposeSecret;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;
use turno_config::Secret;
use turno_config::action::OAuthConfig;
use turno_types::tool::{ToolError, ToolErrorKind};
use url::Url;

pub struct SmtpClient {
    url: Secret,
    ca_certificate: Option<Certificate>,
    tokens: Option<TokenCache>,
    /// The XOAUTH2 user if the URL names none.
    sender_address: String,
    pending_connections: PendingConnections<Result<AsyncSmtpConnection, ToolError>>,
}

struct ServerSettings {
    host: String,
    port: u16,
    tls: TlsMode,
    username: String,
    password: Option<String>,
}

#[derive(PartialEq)]
enum TlsMode {
    Implicit,
    Required,
    Opportunistic,
    None,
}

/// The command of a mail transaction that failed.
#[derive(PartialEq)]
enum Phase {
    /// `MAIL FROM`, which is the same for every call of the tool.
    Sender,
    /// `RCPT TO` and `DATA`.
    Recipient,
    /// The message itself.
    Content,
}

impl SmtpClient {
    pub fn new(
        url: &Secret,
        ca_file: Option<PathBuf>,
        oauth: Option<OAuthConfig>,
        sender_address: String,
    ) -> Result<Self, SetupError> {
        let server = ServerSettings::parse(url.resolve_text()?.expose_secret())?;
        if oauth.is_some() && server.password.is_some() {
            return Err(SetupError::PasswordWithOAuth);
        }
        Ok(Self {
            url: url.clone(),
            ca_certificate: ca_file.map(read_certificate).transpose()?,
            tokens: oauth.map(TokenCache::new),
            sender_address,
            pending_connections: PendingConnections::default(),
        })
    }

    pub async fn send_message(
        &self,
        message: &Message,
        clients: &HttpClients,
        call: &CallContext,
        secrets: &SecretRegistry,
    ) -> Result<(), ToolError> {
        let Some(tokens) = &self.tokens else { return self.send_with_token(message, None, call, secrets).await };
        let token = call.await_before_send(tokens.get_token(clients, secrets)).await?;
        let outcome = self.send_with_token(message, Some(token.clone()), call, secrets).await;
        tokens.record_outcome(&token, outcome)
    }

    async fn send_with_token(
        &self,
        message: &Message,
        token: Option<AccessToken>,
        call: &CallContext,
        secrets: &SecretRegistry,
    ) -> Result<(), ToolError> {
        let url = secrets.resolve_secret(&self.url)?.expose_secret().to_owned();
        let open_connection =
            open_connection(url.clone(), self.ca_certificate.clone(), token, self.sender_address.clone());
        let mut connection = call
            .await_before_send(self.pending_connections.acquire_connection(url, call.send_deadline, open_connection))
            .await??;
        call.check_send_deadline()?;

        let envelope = message.envelope();
        let is_ascii_only = envelope.to().iter().chain(envelope.from()).all(|address| address.to_string().is_ascii());
        let send_envelope = async {
            let options = if is_ascii_only { vec![] } else { vec![MailParameter::SmtpUtfEight] };
            let sender_reply = connection.command(Mail::new(envelope.from().cloned(), options)).await;
            sender_reply.map_err(|error| convert_error(&error, Phase::Sender))?;
            let convert_recipient_error = |error| convert_error(&error, Phase::Recipient);
            for recipient in envelope.to() {
                connection.command(Rcpt::new(recipient.clone(), vec![])).await.map_err(convert_recipient_error)?;
            }
            connection.command(Data).await.map_err(convert_recipient_error)
        };
        call.await_before_send(send_envelope).await?;

        let data = message.formatted();
        let deliver = async { connection.message(&data).await.map_err(|error| convert_error(&error, Phase::Content)) };
        call.await_after_send(deliver).await?;
        tokio::spawn(tokio::time::timeout(Duration::from_secs(5), async move { connection.quit().await }));
        Ok(())
    }

    pub async fn check_health(&self, clients: &HttpClients, secrets: &SecretRegistry) -> Result<String, ToolError> {
        let url = secrets.resolve_secret(&self.url)?;
        let token = match &self.tokens {
            Some(tokens) => Some(tokens.get_token(clients, secrets).await?),
            None => None,
        };
        let connection = open_connection(
            url.expose_secret().into(),
            self.ca_certificate.clone(),
            token,
            self.sender_address.clone(),
        )
        .await;
        let mut connection = connection?;
        let preposition = if connection.is_encrypted() { "with" } else { "without" };
        let report = format!("the SMTP server {} answers, {preposition} TLS", connection.server_info().name());
        _ = connection.quit().await;
        Ok(report)
    }
}

impl ServerSettings {
    fn parse(url: &str) -> Result<Self, SetupError> {
        let url = Url::parse(url).map_err(SetupError::MalformedSmtpUrl)?;
        let host = url.host_str().ok_or(SetupError::MissingSmtpHost)?.trim_matches(['[', ']']).to_owned();
        let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let (tls, port) = match (url.scheme(), url.query()) {
            ("smtps", None) => (TlsMode::Implicit, SUBMISSIONS_PORT),
            ("smtp", None) if is_loopback => (TlsMode::Opportunistic, SMTP_PORT),
            ("smtp", None | Some("tls=required")) => (TlsMode::Required, SUBMISSION_PORT),
            ("smtp", Some("tls=none")) => (TlsMode::None, SMTP_PORT),
            _ => return Err(SetupError::UnsupportedSmtpUrl),
        };
        let decode_part = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let username = decode_part(url.username());
        let password = url.password().map(decode_part);
        Ok(Self { host, port: url.port().unwrap_or(port), tls, username, password })
    }
}

fn read_certificate(path: PathBuf) -> Result<Certificate, SetupError> {
    let certificate = match std::fs::read(&path) {
        Ok(pem) => Certificate::from_pem(&pem).map_err(Into::into),
        Err(error) => Err(error.into()),
    };
    certificate.map_err(|source| SetupError::UnreadableCertificate { path, source })
}

async fn open_connection(
    url: String,
    ca_certificate: Option<Certificate>,
    token: Option<AccessToken>,
    sender_address: String,
) -> Result<AsyncSmtpConnection, ToolError> {
    let ServerSettings { host, port, tls, username, password } =
        ServerSettings::parse(&url).map_err(|reason| ToolErrorKind::NotSent.with_message(reason))?;
    let client_id = ClientId::default();
    let parameters = || {
        ca_certificate
            .iter()
            .cloned()
            .fold(TlsParameters::builder(host.clone()), |tls, ca_certificate| tls.add_root_certificate(ca_certificate))
            .build()
    };
    let open = async {
        let wrapper = (tls == TlsMode::Implicit).then(parameters).transpose()?;
        let mut connection =
            AsyncSmtpConnection::connect_tokio1((&*host, port), None, &client_id, wrapper, None).await?;
        if tls == TlsMode::Required || tls == TlsMode::Opportunistic && connection.can_starttls() {
            connection.starttls(parameters()?, &client_id).await?;
        }
        Ok::<_, Error>(connection)
    };
    let mut connection = open.await.map_err(|error| {
        let remedy = "check `smtp_url`, and give `ca_file` if the server's certificate is a private one";
        ToolErrorKind::NotSent
            .with_message(format!("cannot connect to {host}:{port}: {}; {remedy}", format_error_chain(&error)))
    })?;
    let (mechanisms, credentials, remedy) = match (token, password) {
        (Some(token), _) => {
            let username = if username.is_empty() { sender_address } else { username };
            let credentials = Credentials::new(username, token.access_token.expose_secret().into());
            (&[Mechanism::Xoauth2][..], credentials, "check that the `oauth` client may send as this mailbox")
        }
        (None, Some(password)) => {
            (DEFAULT_MECHANISMS, Credentials::new(username, password), "check the user and password in `smtp_url`")
        }
        (None, None) => return Ok(connection),
    };
    connection.auth(mechanisms, &credentials).await.map_err(|error| {
        let kind = if error.is_permanent() || error.is_client() {
            ToolErrorKind::Unauthorized
        } else {
            ToolErrorKind::NotSent
        };
        kind.with_message(format!("cannot log in to {host}: {error}; {remedy}"))
    })?;
    Ok(connection)
}

/// A server that replies with an error code has not accepted the message.
fn convert_error(error: &Error, phase: Phase) -> ToolError {
    let kind = match error.status().map(u16::from) {
        Some(530 | 535) => ToolErrorKind::Unauthorized,
        // The service is shutting down or throttling, whichever command it answers.
        Some(421) => ToolErrorKind::RateLimited,
        Some(400..500) if phase == Phase::Sender => ToolErrorKind::RateLimited,
        // A full mailbox or greylisting concerns this message alone.
        Some(400..500) => ToolErrorKind::Deferred,
        Some(500..600) => ToolErrorKind::Rejected,
        _ if phase == Phase::Content => ToolErrorKind::Unknown,
        _ => ToolErrorKind::NotSent,
    };
    kind.with_message(format!("SMTP: {}", format_error_chain(error)))
}
