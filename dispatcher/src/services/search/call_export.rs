//! The list of calls as a CSV file.

use super::SearchService;
use super::calls::CallPage;
use crate::auth::Caller;
use crate::files::export::{BYTE_ORDER_MARK, write_record};
use crate::services::validation::validate_page_size;
use crate::services::{ByteStream, Permission, Result, ServiceError};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use turno_types::api::{CallDecision, CallFilter, CallRecord};

const PAGE_SIZE: usize = 200;
const COLUMNS: [&str; 14] = [
    "time",
    "tool",
    "outcome",
    "input",
    "result",
    "decided_by",
    "verdict",
    "decision_reason",
    "edited",
    "agent",
    "submitter",
    "key",
    "task",
    "call",
];

struct CallExport {
    service: SearchService,
    caller: Caller,
    /// `after` is the cursor of the next page.
    filter: CallFilter,
    remaining_count: usize,
}

impl SearchService {
    /// Each page is read when the client asks for more, so a stalled download holds no thread and at most one page.
    pub async fn export_calls(&self, caller: &Caller, filter: CallFilter) -> Result<ByteStream> {
        caller.require_permission(Permission::View)?;
        let remaining_count = if filter.limit.is_some() { validate_page_size(filter.limit)? } else { usize::MAX };
        if self.is_indexing().await? {
            let message = "older calls are still being indexed, so the export would be incomplete; retry shortly";
            return Err(ServiceError::Unavailable(message.into()));
        }
        let mut export = CallExport { service: self.clone(), caller: caller.clone(), filter, remaining_count };
        // The first page is read before the response starts, so that an invalid filter gets an error status.
        let first_page = export.read_page().await?;
        let header = encode_rows([COLUMNS.map(String::from)])?;
        let later_pages = stream::try_unfold(export, |mut export| async move {
            if export.remaining_count == 0 {
                return Ok(None);
            }
            let page = export.read_page().await?;
            Ok(Some((page, export)))
        });
        Ok(stream::iter([BYTE_ORDER_MARK.into(), header, first_page]).map(Ok).chain(later_pages).boxed())
    }
}

impl CallExport {
    async fn read_page(&mut self) -> Result<Bytes> {
        self.filter.limit = Some(self.remaining_count.min(PAGE_SIZE));
        let CallPage { page, read_error } = self.service.query_calls(&self.caller, &self.filter).await?;
        // A file that silently lacked the calls of an unreadable task would be taken as complete.
        if let Some(error) = read_error {
            return Err(error.into());
        }
        self.remaining_count = if page.next.is_some() { self.remaining_count - page.items.len() } else { 0 };
        self.filter.after = page.next;
        encode_rows(page.items.into_iter().map(format_row))
    }
}

fn format_row(call: CallRecord) -> [String; COLUMNS.len()] {
    let join_decisions = |get_field: fn(&CallDecision) -> &str| {
        call.decisions.iter().map(get_field).filter(|field| !field.is_empty()).collect::<Vec<_>>().join(", ")
    };
    [
        format!("{:.3}", call.time),
        call.tool,
        call.outcome.to_string(),
        call.input.to_compact().to_string(),
        call.result.unwrap_or_default(),
        join_decisions(|decision| &decision.user),
        join_decisions(|decision| decision.verdict.into()),
        join_decisions(|decision| decision.reason.as_deref().unwrap_or_default()),
        call.decisions.iter().any(|decision| decision.edited).to_string(),
        call.agent,
        call.submitter,
        call.key.unwrap_or_default(),
        call.task.to_string(),
        call.id.to_string(),
    ]
}

fn encode_rows(rows: impl IntoIterator<Item = [String; COLUMNS.len()]>) -> Result<Bytes> {
    let mut writer = csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(Vec::new());
    let written = rows.into_iter().try_for_each(|row| write_record(&mut writer, row.into_iter()));
    let encoded = written.and_then(|()| writer.into_inner().map_err(csv::IntoInnerError::into_error));
    encoded.map(Bytes::from).map_err(|error| ServiceError::Internal(format!("cannot encode the calls as CSV: {error}")))
}
