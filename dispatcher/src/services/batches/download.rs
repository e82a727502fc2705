//! Streams a batch's results. Rows are read and encoded only when the client asks for more bytes, so a stalled download
//! holds one chunk of memory and no thread.

use super::BatchService;
use crate::auth::Caller;
use crate::blocking::run_blocking;
use crate::files::export::ResultsWriter;
use crate::services::unreadable::build_unreadable_task_view;
use crate::services::{ByteStream, Permission, Result, ServiceError};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use std::io::{self, Seek, Write};
use std::sync::Arc;
use tokio::sync::Semaphore;
use tokio_util::io::ReaderStream;
use turno_core::batch::Batch;
use turno_core::keys::{self, ArchivedRow};
use turno_core::task::Task;
use turno_store::IndexRange;
use turno_types::api::{self, Format};
use turno_types::id::BatchId;

const CHUNK_ROW_COUNT: u32 = 64;
const FILE_BUFFER_BYTES: usize = 64 << 10;

/// Bounds the chunks that are read and encoded at once, so that many downloads cannot starve the store or the blocking
/// pool. A permit is never held while waiting for a client.
static CHUNK_PERMITS: Semaphore = Semaphore::const_new(2);

impl BatchService {
    /// In the order submitted, each task as it is when its row is reached.
    pub async fn stream_batch_results(&self, caller: &Caller, id: BatchId, format: Format) -> Result<ByteStream> {
        let batch = self.load_authorized_batch(caller, Permission::View, id).await?.into_state();
        let reader = RowReader { service: self.clone(), batch, next_row: 1 };
        match format {
            Format::Xlsx => Ok(stream::once(stream_workbook(reader)).try_flatten().boxed()),
            Format::Csv | Format::Jsonl => stream_text(reader, format),
        }
    }
}

fn stream_text(reader: RowReader, format: Format) -> Result<ByteStream> {
    let buffer = SharedBuffer::default();
    let writer = reader.create_writer(format, buffer.clone())?;
    let chunks = stream::try_unfold(Some((reader, writer, buffer)), async |state| {
        let Some((mut reader, writer, buffer)) = state else { return Ok(None) };
        if reader.is_done() {
            writer.finish_file().map_err(convert_write_error)?;
            return Ok(Some((buffer.take_bytes(), None)));
        }
        let writer = reader.write_chunk(writer).await?;
        Ok(Some((buffer.take_bytes(), Some((reader, writer, buffer)))))
    });
    Ok(chunks.boxed())
}

/// A workbook can be serialized only when it is complete, so it goes through an anonymous temporary file.
async fn stream_workbook(mut reader: RowReader) -> Result<ByteStream> {
    let mut writer =
        reader.create_writer(Format::Xlsx, tempfile::tempfile().map_err(ServiceError::from_temp_file_error)?)?;
    while !reader.is_done() {
        writer = reader.write_chunk(writer).await?;
    }
    let mut file = run_blocking(move || writer.finish_file()).await?.map_err(convert_write_error)?;
    file.rewind().map_err(ServiceError::from_temp_file_error)?;
    Ok(ReaderStream::with_capacity(tokio::fs::File::from_std(file), FILE_BUFFER_BYTES)
        .map_err(ServiceError::from_temp_file_error)
        .boxed())
}

fn convert_write_error(error: io::Error) -> ServiceError {
    ServiceError::Internal(format!("cannot write the results: {error}"))
}

struct RowReader {
    service: BatchService,
    batch: Batch,
    next_row: u32,
}

impl RowReader {
    fn is_done(&self) -> bool {
        self.next_row > self.batch.total
    }

    fn create_writer<W: Write + Send>(&self, format: Format, output: W) -> Result<ResultsWriter<W>> {
        let agent = self.service.config.agents.get(&self.batch.spec.agent);
        let schema = agent.and_then(|agent| agent.output_schema.as_ref()).map(|schema| schema.get_source());
        ResultsWriter::new(format, &self.batch.spec.columns, schema, output).map_err(convert_write_error)
    }

    async fn write_chunk<W: Write + Send + 'static>(
        &mut self,
        mut writer: ResultsWriter<W>,
    ) -> Result<ResultsWriter<W>> {
        let _permit = CHUNK_PERMITS.acquire().await.expect("the semaphore is never closed");
        let last_row = self.batch.total.min(self.next_row + CHUNK_ROW_COUNT - 1);
        let logs: Vec<_> = (self.next_row..=last_row).map(|row| self.batch.id.get_task_id(row).to_log_id()).collect();
        let page = self.service.repository.load_page::<Task>(&logs).await?;
        let mut views = Vec::with_capacity(page.len());
        for task in page {
            let id = self.batch.id.get_task_id(self.next_row);
            self.next_row += 1;
            if !task.as_ref().is_ok_and(|task| task.exists())
                && let Some(view) = build_unreadable_task_view(
                    &self.service.corruption_scanner,
                    &self.service.repository,
                    &self.batch,
                    id,
                )
                .await?
            {
                views.push(view);
                continue;
            }
            let task = task?;
            views.push(if task.exists() { task.to_view(Some(&self.batch)) } else { self.view_archived(&task).await? });
        }
        let write = move || views.iter().try_for_each(|view| writer.write_row(view)).map(|()| writer);
        run_blocking(write).await?.map_err(convert_write_error)
    }

    /// Returns the row of an archived task, whose journal in the store is `blank`.
    async fn view_archived(&self, blank: &Task) -> Result<api::Task> {
        let scan = IndexRange::from_prefix(keys::ARCHIVED, &blank.id.to_bytes()).scan_first(1);
        let row = self.service.repository.scan_index(scan).await?.pop().and_then(|member| ArchivedRow::parse(&member));
        let row =
            row.ok_or_else(|| ServiceError::Internal(format!("{} is missing; run `turno audit verify`", blank.id)))?;
        Ok(api::Task {
            agent: self.batch.spec.agent.clone(),
            submitter: self.batch.submitter.clone(),
            state: row.status.state,
            reason: row.status.reason,
            cost: row.cost,
            created_at: self.batch.created_at.to_timestamp(),
            removed: Some(api::Removal::Archived),
            ..blank.to_view(None)
        })
    }
}

/// An output that can be drained while a [`ResultsWriter`] owns it.
#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl SharedBuffer {
    fn take_bytes(&self) -> Bytes {
        std::mem::take(&mut *self.0.lock()).into()
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
