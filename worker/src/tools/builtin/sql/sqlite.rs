//! SQLite files, opened for each call so that nothing stays locked between them.

use super::{InputFields, QueryResult, Statement, build_timeout_error};
use crate::tools::call::{CallContext, check_deadline};
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, params_from_iter};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use turno_types::json::Json;
use turno_types::tool::{ToolError, ToolErrorKind};

/// Threads that one tool may occupy. A write takes them all: the file has one writer, and waiting for its lock is slow.
const MAX_THREADS: u32 = 4;

pub struct SqliteClient {
    path: PathBuf,
    threads: Semaphore,
}

impl SqliteClient {
    pub fn new(path: PathBuf) -> Self {
        Self { path, threads: Semaphore::new(MAX_THREADS as usize) }
    }

    pub async fn execute_statements(
        &self,
        statements: Arc<[Statement]>,
        fields: InputFields,
        mut query_result: QueryResult,
        call: &CallContext,
    ) -> Result<QueryResult, ToolError> {
        let threads = self.threads.acquire_many(if call.is_read_only { 1 } else { MAX_THREADS });
        let _threads = call.await_before_send(async { Ok(threads.await) }).await?;
        let path = self.path.clone();
        let is_read = call.is_read_only;
        let send_deadline = call.send_deadline;
        let rollback_deadline = call.get_rollback_deadline();
        let query_result = call
            .run_blocking(move || {
                let mut connection = open_connection(&path, is_read)?;
                connection.busy_timeout(rollback_deadline - Instant::now()).map_err(convert_rollback_error)?;
                connection
                    .progress_handler(1000, Some(move || Instant::now() > rollback_deadline))
                    .map_err(convert_rollback_error)?;
                connection
                    .execute_batch(if is_read { "BEGIN" } else { "BEGIN IMMEDIATE" })
                    .map_err(convert_rollback_error)?;
                check_deadline(send_deadline)?;
                for statement in statements.iter() {
                    execute_statement(&connection, statement, &fields, &mut query_result)
                        .map_err(convert_rollback_error)?;
                }
                connection.execute_batch("COMMIT").map_err(|error| match error.sqlite_error_code() {
                    Some(ErrorCode::ConstraintViolation | ErrorCode::DatabaseBusy) => convert_rollback_error(error),
                    _ => ToolErrorKind::Unknown.with_message(format!("the commit failed: {error}")),
                })?;
                Ok(query_result)
            })
            .await?;
        // The thread permits are still held, so that no further query adds to the memory while this one waits.
        call.reservation.reserve_bytes(query_result.get_byte_count()).await;
        Ok(query_result)
    }

    pub fn check_statements(&self, statements: &[Statement]) -> Result<(), ToolError> {
        let connection = open_connection(&self.path, true)?;
        statements
            .iter()
            .try_for_each(|statement| connection.prepare(&statement.text).map(drop))
            .map_err(convert_rollback_error)
    }
}

/// Opens an existing database, so that a mistyped `path` does not create an empty one.
fn open_connection(path: &Path, is_read: bool) -> Result<Connection, ToolError> {
    let access = if is_read { OpenFlags::SQLITE_OPEN_READ_ONLY } else { OpenFlags::SQLITE_OPEN_READ_WRITE };
    Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX).map_err(|error| {
        // A mistyped path is final. An existing file can also fail to open because no file descriptor is free.
        if path.is_file() { convert_rollback_error(error) } else { ToolErrorKind::Rejected.with_message(error) }
    })
}

fn execute_statement(
    connection: &Connection,
    statement: &Statement,
    fields: &InputFields,
    query_result: &mut QueryResult,
) -> rusqlite::Result<()> {
    let mut prepared = connection.prepare(&statement.text)?;
    let columns: Vec<_> = prepared.column_names().map(|name| Json::from_value(&name)).collect();
    let values = statement.parameter_names.iter().map(|name| fields.get(name).map_or(Value::Null, convert_parameter));
    // All of a statement's changes are made by its first step, so the rest of its rows can be left unread.
    let mut rows = prepared.query(params_from_iter(values))?;
    if columns.is_empty() {
        rows.next()?;
    } else {
        query_result.begin_rows();
        let mut admitted_rows = Vec::new();
        while let Some(row) = rows.next()? {
            let object = convert_row_to_json(&columns, row)?;
            if !query_result.admit_row(object.len()) {
                break;
            }
            admitted_rows.push(object);
        }
        query_result.rows = Some(admitted_rows);
    }
    drop(rows);
    query_result.count_changes(statement, connection.changes());
    Ok(())
}

fn convert_parameter(value: &Json) -> Value {
    use serde_json::Value as Parsed;
    match value.parse() {
        Ok(Parsed::Null) => Value::Null,
        Ok(Parsed::Bool(boolean)) => boolean.into(),
        Ok(Parsed::String(text)) => text.into(),
        Ok(Parsed::Number(number)) if number.is_i64() => number.as_i64().into(),
        Ok(Parsed::Number(number)) if value.as_str().contains(['.', 'e', 'E']) => number.as_f64().into(),
        // Lists and objects, and integers that a float would round.
        _ => value.to_compact().as_str().to_owned().into(),
    }
}

fn convert_row_to_json(columns: &[Json], row: &Row) -> rusqlite::Result<String> {
    let member = |(index, column)| {
        let value = match row.get_ref(index)? {
            ValueRef::Null => Json::from_value(&()),
            ValueRef::Integer(number) => Json::from_value(&number),
            ValueRef::Real(number) => Json::from_value(&number),
            ValueRef::Text(text) => Json::from_value(&String::from_utf8_lossy(text)),
            // As PostgreSQL writes them.
            ValueRef::Blob(bytes) => Json::from_value(&format!("\\x{}", hex::encode(bytes))),
        };
        Ok(format!("{column}:{value}"))
    };
    Ok(format!("{{{}}}", columns.iter().enumerate().map(member).collect::<rusqlite::Result<Vec<_>>>()?.join(",")))
}

/// Closing a connection rolls back its open transaction.
fn convert_rollback_error(error: rusqlite::Error) -> ToolError {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => ToolErrorKind::RateLimited.with_message(error),
        Some(ErrorCode::CannotOpen | ErrorCode::DiskFull) => ToolErrorKind::NotSent.with_message(error),
        Some(ErrorCode::OperationInterrupted) => build_timeout_error(),
        _ => ToolErrorKind::Rejected.with_message(error),
    }
}
