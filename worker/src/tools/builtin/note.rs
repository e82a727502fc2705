//! Appends text to a file.

use crate::tools::call::CallContext;
use crate::tools::disk;
use crate::tools::output::RawOutput;
use crate::tools::secrets::SecretRegistry;
use crate::tools::tool::{RegisteredTool, Tool};
use async_trait::async_trait;
use serde::Deserialize;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use turno_config::ToolConfig;
use turno_types::tool::{ToolError, ToolErrorKind};

pub struct NoteTool {
    path: PathBuf,
}

impl NoteTool {
    pub fn new(path: PathBuf) -> Self {
        Self { path }
    }
}

#[async_trait]
impl Tool for NoteTool {
    async fn execute_call(&self, call: &CallContext) -> Result<RawOutput, ToolError> {
        #[derive(Deserialize)]
        struct Input {
            text: String,
        }
        let Input { text } = call.parse_input()?;
        let path = self.path.clone();
        call.run_blocking(move || {
            let file = disk::open_file(&path, File::options().read(true).append(true));
            let file = file.map_err(|error| disk::convert_unwritten_error(&path, error))?;
            append_note(file, &path, &text).map_err(disk::map_write_error(ToolErrorKind::Unknown, &path))
        })
        .await?;
        Ok("Saved.".to_owned().into())
    }
}

#[async_trait]
impl RegisteredTool for NoteTool {
    async fn check_health(&self, _: &ToolConfig, _: &SecretRegistry) -> Option<Result<String, ToolError>> {
        Some(disk::check_writable(&self.path))
    }
}

fn append_note(mut file: File, path: &Path, text: &str) -> io::Result<()> {
    // A file that was edited by hand may end in the middle of a line.
    let mut last_byte = *b"\n";
    file.read_at(&mut last_byte, file.metadata()?.len().saturating_sub(1))?;
    let line_break = |present: bool| if present { "" } else { "\n" };
    // One write, so that notes from several workers do not interleave.
    file.write_all([line_break(&last_byte == b"\n"), text, line_break(text.ends_with('\n'))].concat().as_bytes())?;
    file.sync_all()?;
    disk::sync_parent_directory(path)
}
