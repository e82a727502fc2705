//! The PostgreSQL client. Nothing changes until the commit is sent, so only a lost commit has an unknown outcome.

use super::postgres_url::parse_connection_url;
use super::{InputFields, QueryResult, Statement, build_timeout_error};
use crate::tools::call::{CallContext, format_error_chain};
use crate::tools::secrets::SecretRegistry;
use bytes::BytesMut;
use deadpool_postgres::{Manager, ManagerConfig, Object, Pool, PoolError, RecyclingMethod, Runtime};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls_platform_verifier::BuilderVerifierExt;
use secrecy::{ExposeSecret, SecretString};
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::{Format, FromSql, IsNull, Kind, ToSql, Type, to_sql_checked};
use tokio_postgres::{Column, Error, Row, Transaction};
use tokio_postgres_rustls::MakeRustlsConnect;
use turno_config::Secret;
use turno_types::json::Json;
use turno_types::tool::{ToolError, ToolErrorKind};

/// The pool size. Each tool has its own pool, so that a slow query blocks no other tool.
const MAX_CONNECTIONS: usize = 8;

type AnyError = Box<dyn std::error::Error + Send + Sync>;

pub struct PostgresClient {
    url: Secret,
    ca_file: Option<PathBuf>,
    /// The base of relative certificate paths.
    config_directory: PathBuf,
    /// With the URL that it was made from, which changes when a password is rotated.
    pool: Mutex<Option<(SecretString, Pool)>>,
}

impl PostgresClient {
    pub fn new(url: Secret, ca_file: Option<PathBuf>, config_directory: PathBuf) -> Self {
        Self { url, ca_file, config_directory, pool: Mutex::default() }
    }

    pub async fn execute_statements(
        &self,
        statements: &[Statement],
        fields: &InputFields,
        query_result: &mut QueryResult,
        call: &CallContext,
        secrets: &SecretRegistry,
    ) -> Result<(), ToolError> {
        let mut connection = call.await_before_send(self.acquire_connection(call.is_read_only, secrets)).await?;
        call.check_send_deadline()?;
        let client: &mut tokio_postgres::Client = &mut connection;
        let work = async {
            // A write keeps the default access mode, so that `default_transaction_read_only` fences it.
            let builder = client.build_transaction();
            let transaction = if call.is_read_only { builder.read_only(true) } else { builder }.start().await?;
            // Server-side timeouts ensure that no query keeps its locks after the call has timed out.
            let timeout_ms = (call.get_rollback_deadline() - Instant::now()).as_millis().clamp(1, i32::MAX as u128);
            let limits = ["statement_timeout", "idle_in_transaction_session_timeout"];
            transaction
                .batch_execute(&limits.map(|limit| format!("SET LOCAL {limit} = {timeout_ms};")).concat())
                .await?;
            for statement in statements {
                execute_statement(&transaction, statement, fields, query_result, call.is_read_only).await?;
            }
            Ok(transaction)
        };
        let transaction = timeout_at(call.get_rollback_deadline(), work).await.map_err(|_| build_timeout_error())?;
        let transaction = transaction.map_err(|error| self.convert_statement_error(error, call.is_read_only))?;
        let commit = async {
            transaction.commit().await.map_err(|error| match get_severity(&error) {
                Some(Severity::Error) if !is_connection_failure(&error) => convert_rollback_error(error),
                _ => ToolErrorKind::Unknown
                    .with_message(format!("the commit got no response: {}", format_error_chain(&error))),
            })
        };
        call.await_after_send(commit).await?;
        // The connection is still held, so that no further query adds to the memory while this one waits.
        call.reservation.reserve_bytes(query_result.get_byte_count()).await;
        Ok(())
    }

    /// SQLSTATE 25006 on a write means that the server has become a standby. Every pooled connection leads to that
    /// server, so the pool is discarded and the next attempt resolves the host again. On a read it means that the
    /// query tried to write.
    fn convert_statement_error(&self, error: Error, is_read: bool) -> ToolError {
        if is_read || error.code() != Some(&SqlState::READ_ONLY_SQL_TRANSACTION) {
            return convert_rollback_error(error);
        }
        self.pool.lock().take();
        ToolErrorKind::RateLimited.with_message(format!(
            "the server is read-only; `url` must reach the primary: {}",
            format_error_chain(&error)
        ))
    }

    pub async fn check_statements(
        &self,
        statements: &[Statement],
        is_read: bool,
        secrets: &SecretRegistry,
    ) -> Result<(), ToolError> {
        let connection = self.acquire_connection(is_read, secrets).await?;
        for statement in statements {
            connection.prepare(&statement.text).await.map_err(convert_rollback_error)?;
        }
        Ok(())
    }

    async fn acquire_connection(&self, is_read: bool, secrets: &SecretRegistry) -> Result<Object, ToolError> {
        let build_connect_error = |kind: ToolErrorKind, error: &dyn std::error::Error| {
            let remedy = "check `url`, and give `ca_file` if the server's certificate is a private one";
            kind.with_message(format!("cannot connect to PostgreSQL: {}; {remedy}", format_error_chain(error)))
        };
        let pool = self
            .get_pool(secrets.resolve_secret(&self.url)?, is_read)
            .map_err(|error| build_connect_error(ToolErrorKind::NotSent, &*error))?;
        pool.get().await.map_err(|error| match error {
            PoolError::Backend(error) if error.code().is_some_and(|state| state.code().starts_with("28")) => {
                let remedy = "check the user and password in `url`";
                ToolErrorKind::Unauthorized
                    .with_message(format!("cannot log in to PostgreSQL: {}; {remedy}", format_error_chain(&error)))
            }
            error => build_connect_error(ToolErrorKind::NotSent, &error),
        })
    }

    fn get_pool(&self, url: SecretString, is_read: bool) -> Result<Pool, AnyError> {
        let mut current = self.pool.lock();
        if let Some((_, pool)) = current.as_ref().filter(|(old, _)| old.expose_secret() == url.expose_secret()) {
            return Ok(pool.clone());
        }
        let settings = parse_connection_url(url.expose_secret(), is_read)?;
        let tls_config = self.build_tls_config(self.ca_file.as_ref().or(settings.root_certificate_path.as_ref()))?;
        let options = ManagerConfig { recycling_method: RecyclingMethod::Verified };
        let manager = Manager::from_config(settings.driver_config, MakeRustlsConnect::new(tls_config), options);
        let builder = Pool::builder(manager).max_size(MAX_CONNECTIONS).runtime(Runtime::Tokio1);
        let pool = builder.recycle_timeout(Some(Duration::from_secs(1))).build()?;
        *current = Some((url, pool.clone()));
        Ok(pool)
    }

    fn build_tls_config(&self, ca_file: Option<&PathBuf>) -> Result<rustls::ClientConfig, AnyError> {
        let provider = CryptoProvider::get_default().ok_or("no TLS provider is installed")?;
        let builder =
            rustls::ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
        let Some(path) = ca_file.map(|path| self.config_directory.join(path)) else {
            return Ok(builder.with_platform_verifier()?.with_no_client_auth());
        };
        let mut roots = rustls::RootCertStore::empty();
        for ca in CertificateDer::pem_file_iter(&path).map_err(|error| format!("{}: {error}", path.display()))? {
            roots.add(ca?)?;
        }
        Ok(builder.with_root_certificates(roots).with_no_client_auth())
    }
}

async fn execute_statement(
    transaction: &Transaction<'_>,
    statement: &Statement,
    fields: &InputFields,
    query_result: &mut QueryResult,
    is_read: bool,
) -> Result<(), Error> {
    let prepared = transaction.prepare(&statement.text).await?;
    let values = statement
        .parameter_names
        .iter()
        .map(|name| fields.get(name).filter(|value| value.as_str() != "null").map(Field));
    let portal = transaction.bind_raw(&prepared, values).await?;
    // A write runs to its end, however few of its rows are shown.
    let row_limit = if is_read { i32::try_from(query_result.max_rows.saturating_add(1)).unwrap_or(0) } else { 0 };
    let mut rows = pin!(transaction.query_portal_raw(&portal, row_limit).await?);
    let has_rows = !prepared.columns().is_empty();
    if has_rows {
        query_result.begin_rows();
    }
    let mut admitted_rows = Vec::new();
    while let Some(row) = rows.try_next().await? {
        if query_result.admit_row(row.raw_size_bytes()) {
            admitted_rows.push(row);
        }
    }
    query_result.count_changes(statement, rows.rows_affected().unwrap_or(0));
    if has_rows {
        query_result.rows = Some(convert_rows_to_json(transaction, prepared.columns(), &admitted_rows).await?);
    }
    Ok(())
}

/// Sends `rows` back to the server, in one pipeline, for conversion to JSON: only it knows each of its types exactly.
async fn convert_rows_to_json(
    transaction: &Transaction<'_>,
    columns: &[Column],
    rows: &[Row],
) -> Result<Vec<String>, Error> {
    let format_column =
        |(column, number): (&Column, usize)| format!("${number} AS \"{}\"", column.name().replace('"', "\"\""));
    let list = columns.iter().zip(1..).map(format_column).collect::<Vec<_>>().join(", ");
    let types =
        columns.iter().map(|column| if *column.type_() == Type::VOID { Type::TEXT } else { column.type_().clone() });
    let query = format!("SELECT row_to_json(r.*)::text FROM (SELECT {list}) r");
    let prepared = transaction.prepare_typed(&query, &types.collect::<Vec<_>>()).await?;
    let convert_row = async |row: &Row| {
        let values =
            (0..row.len()).map(|index| row.try_get(index)).collect::<Result<Vec<Option<RawColumnValue>>, _>>()?;
        let values: Vec<_> = values.iter().map(|value| value as &(dyn ToSql + Sync)).collect();
        transaction.query_one(&prepared, &values).await?.try_get(0)
    };
    let mut pipeline = Vec::new();
    for row in rows {
        pipeline.push(convert_row(row));
    }
    try_join_all(pipeline).await
}

fn get_severity(error: &Error) -> Option<Severity> {
    error.as_db_error()?.parsed_severity()
}

/// Classes 08 (connection exception) and 57P (operator intervention), which a proxy can report as a plain `ERROR`.
fn is_connection_failure(error: &Error) -> bool {
    // 08P01, a protocol violation, is also the server's answer to some malformed parameter values.
    let state = error.code().filter(|state| **state != SqlState::PROTOCOL_VIOLATION);
    state.is_some_and(|state| state.code().starts_with("08") || state.code().starts_with("57P"))
}

fn convert_rollback_error(error: Error) -> ToolError {
    let contention_states = [SqlState::T_R_SERIALIZATION_FAILURE, SqlState::T_R_DEADLOCK_DETECTED];
    match error.as_db_error() {
        Some(server_error) if *server_error.code() == SqlState::QUERY_CANCELED => build_timeout_error(),
        Some(server_error)
            if get_severity(&error) == Some(Severity::Error)
                && !contention_states.contains(server_error.code())
                && !is_connection_failure(&error) =>
        {
            ToolErrorKind::Rejected.with_message(server_error)
        }
        _ => ToolErrorKind::RateLimited
            .with_message(format!("the transaction was rolled back: {}", format_error_chain(&error))),
    }
}

/// A field of the input, sent as text for the server to read as whichever type the statement needs.
#[derive(Debug)]
struct Field<'a>(&'a Json);

impl ToSql for Field<'_> {
    fn to_sql(&self, expected_type: &Type, out: &mut BytesMut) -> Result<IsNull, AnyError> {
        out.extend_from_slice(format_literal(self.0, expected_type).as_bytes());
        Ok(IsNull::No)
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

fn format_literal(value: &Json, expected_type: &Type) -> String {
    if let (Kind::Array(member), Ok(items)) = (expected_type.kind(), value.parse::<Vec<Option<Json>>>()) {
        let quoted =
            |item: &Json| format!("\"{}\"", format_literal(item, member).replace('\\', "\\\\").replace('"', "\\\""));
        let items: Vec<_> = items.iter().map(|item| item.as_ref().map_or("NULL".into(), quoted)).collect();
        return format!("{{{}}}", items.join(","));
    }
    let text = value.parse().ok().filter(|_| ![Type::JSON, Type::JSONB].contains(expected_type));
    text.unwrap_or_else(|| value.as_str().into())
}

/// A value of any type, as the server sent it.
#[derive(Debug)]
struct RawColumnValue<'a>(&'a [u8]);

impl<'a> FromSql<'a> for RawColumnValue<'a> {
    fn from_sql(_: &Type, bytes: &'a [u8]) -> Result<Self, AnyError> {
        Ok(Self(bytes))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for RawColumnValue<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, AnyError> {
        out.extend_from_slice(self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
