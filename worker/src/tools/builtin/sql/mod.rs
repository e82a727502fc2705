//! Runs a fixed query, in one transaction, with its parameters bound from the input.

mod postgres;
mod postgres_url;
mod sqlite;
mod statement;

use crate::tools::call::CallContext;
use crate::tools::error::SetupError;
use crate::tools::output::RawOutput;
use crate::tools::secrets::SecretRegistry;
use crate::tools::tool::{RegisteredTool, Tool};
use async_trait::async_trait;
use indexmap::IndexMap;
use postgres::PostgresClient;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde::de::IgnoredAny;
use sqlite::SqliteClient;
use statement::Statement;
use std::path::Path;
use std::sync::Arc;
use turno_config::ToolConfig;
use turno_config::action;
use turno_config::rules::Schema;
use turno_types::json::Json;
use turno_types::tool::{Effect, ToolError, ToolErrorKind};

pub struct SqlTool {
    statements: Arc<[Statement]>,
    max_rows: usize,
    database: Database,
}

enum Database {
    Sqlite(SqliteClient),
    Postgres(PostgresClient),
}

/// The input's fields. One that is left out binds as NULL.
type InputFields = IndexMap<String, Json>;

impl SqlTool {
    pub fn new(sql: &action::SqlConfig, schema: Option<&Schema>, directory: &Path) -> Result<Self, SetupError> {
        let statements = statement::split_statements(&sql.query)?;
        check_parameter_names(&statements, schema)?;
        let url = sql.url.resolve_text()?;
        let database = match url.expose_secret().split_once(':') {
            Some(("sqlite", path)) => {
                Database::Sqlite(SqliteClient::new(directory.join(path.strip_prefix("//").unwrap_or(path))))
            }
            Some(("postgres" | "postgresql", _)) => {
                Database::Postgres(PostgresClient::new(sql.url.clone(), sql.ca_file.clone(), directory.into()))
            }
            _ => return Err(SetupError::UnsupportedDatabaseUrl),
        };
        Ok(Self { statements: statements.into(), max_rows: sql.max_rows, database })
    }
}

#[async_trait]
impl Tool for SqlTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        let fields = call.parse_input()?;
        let mut query_result = QueryResult::new(self.max_rows, call.max_output_bytes);
        match &self.database {
            Database::Sqlite(sqlite) => {
                query_result = sqlite.execute_statements(self.statements.clone(), fields, query_result, call).await?
            }
            Database::Postgres(postgres) => {
                postgres.execute_statements(&self.statements, &fields, &mut query_result, call, &call.secrets).await?
            }
        }
        Ok(query_result.into_output(call.is_read_only))
    }
}

#[async_trait]
impl RegisteredTool for SqlTool {
    /// Prepares each statement, which detects an unknown table or column without executing anything.
    async fn check_health(&self, config: &ToolConfig, secrets: &SecretRegistry) -> Option<Result<String, ToolError>> {
        let is_read = config.effect == Effect::Read;
        let result = match &self.database {
            Database::Sqlite(sqlite) => sqlite.check_statements(&self.statements).map(|()| "SQLite"),
            Database::Postgres(postgres) => {
                postgres.check_statements(&self.statements, is_read, secrets).await.map(|()| "PostgreSQL")
            }
        };
        Some(match result {
            Ok(_) if is_read && self.statements.iter().any(|statement| statement.changes_rows) => {
                Err(ToolErrorKind::Rejected
                    .with_message("the query changes rows, which a `read` may not; set effect = \"write\""))
            }
            Ok(database) => Ok(format!("{database} accepts the query")),
            Err(error) if error.kind == ToolErrorKind::Rejected => {
                Err(error.kind.with_message(format!("{error}; correct `query` or `url`")))
            }
            Err(error) => Err(error),
        })
    }
}

/// A misspelt parameter would otherwise be NULL in every call.
fn check_parameter_names(statements: &[Statement], schema: Option<&Schema>) -> Result<(), SetupError> {
    #[derive(Deserialize)]
    struct SchemaProperties {
        properties: IndexMap<String, IgnoredAny>,
    }
    let Some(SchemaProperties { properties }) = schema.and_then(|schema| schema.get_source().parse().ok()) else {
        return Ok(());
    };
    match statements
        .iter()
        .flat_map(|statement| &statement.parameter_names)
        .find(|name| !properties.contains_key(*name))
    {
        Some(name) => Err(SetupError::UnknownParameter { name: name.clone() }),
        None => Ok(()),
    }
}

fn build_timeout_error() -> ToolError {
    ToolErrorKind::Rejected.with_message("the query did not finish within the tool's timeout, and was rolled back")
}

/// The rows of the last statement that has any columns, and the total number of changed rows.
struct QueryResult {
    /// Each is a JSON object.
    rows: Option<Vec<String>>,
    changed_row_count: Option<u64>,
    admitted_row_count: usize,
    seen_byte_count: usize,
    /// Whether a row was omitted because of `max_rows` or `max_bytes`.
    is_truncated: bool,
    max_rows: usize,
    max_bytes: usize,
}

impl QueryResult {
    fn new(max_rows: usize, max_bytes: usize) -> Self {
        Self {
            rows: None,
            changed_row_count: None,
            admitted_row_count: 0,
            seen_byte_count: 0,
            is_truncated: false,
            max_rows,
            max_bytes,
        }
    }

    /// Counts a row of about `byte_count` bytes, and returns whether it is within the limits.
    fn admit_row(&mut self, byte_count: usize) -> bool {
        self.is_truncated |= self.admitted_row_count >= self.max_rows || self.seen_byte_count > self.max_bytes;
        self.admitted_row_count += usize::from(!self.is_truncated);
        self.seen_byte_count += byte_count;
        !self.is_truncated
    }

    fn get_byte_count(&self) -> usize {
        self.rows.iter().flatten().map(String::len).sum()
    }

    fn begin_rows(&mut self) {
        self.admitted_row_count = 0;
        self.seen_byte_count = 0;
        self.is_truncated = false;
    }

    fn count_changes(&mut self, statement: &Statement, changed_row_count: u64) {
        if statement.changes_rows {
            *self.changed_row_count.get_or_insert(0) += changed_row_count;
        }
    }

    fn into_output(self, is_read: bool) -> RawOutput {
        let rows = self.rows.map(|rows| format!("[{}]", rows.join(",")));
        let text = if is_read {
            rows.unwrap_or_else(|| "[]".into())
        } else {
            let changed_row_count = self.changed_row_count.map(|count| format!("\"rows_changed\":{count}"));
            let members =
                Vec::from_iter(changed_row_count.into_iter().chain(rows.map(|rows| format!("\"rows\":{rows}"))));
            format!("{{{}}}", members.join(","))
        };
        let count = self.admitted_row_count;
        RawOutput {
            truncation_notice: self.is_truncated.then(|| format!("only the first {count} rows are shown")),
            ..text.into()
        }
    }
}
