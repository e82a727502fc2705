mod delimited;
mod json;
mod rows;
mod xlsx;

use super::{ImportError, Spool, TaskDraft};
use std::io::Write;
use std::path::Path;
use turno_config::{AgentConfig, Config};

const TEMPLATE: Option<&str> = Some("From {{ email }}: {{ body }}");

fn build_agent(template: Option<&str>) -> AgentConfig {
    let prompt = template.map(|template| format!("prompt = '''{template}'''")).unwrap_or_default();
    let text = format!("[agents.support]\nsystem = 'You help.'\n{prompt}");
    Config::parse(&text, Path::new("turno.toml")).unwrap().agents.swap_remove("support").unwrap()
}

/// Reads a file that has no name, as standard input does.
pub fn import_bytes(bytes: impl AsRef<[u8]>, template: Option<&str>, key: Option<&str>) -> Result<Spool, ImportError> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    Spool::from_file(file, None, &build_agent(template), key)
}

pub fn collect_drafts(spool: &mut Spool) -> Vec<TaskDraft> {
    std::iter::from_fn(|| Some(spool.next_chunk(100).unwrap()).filter(|chunk| !chunk.is_empty())).flatten().collect()
}

#[track_caller]
fn import_prompts(bytes: impl AsRef<[u8]>, template: Option<&str>) -> Vec<String> {
    collect_drafts(&mut import_bytes(bytes, template, None).unwrap()).into_iter().map(|draft| draft.prompt).collect()
}

#[track_caller]
fn expect_invalid_input<T: std::fmt::Debug>(result: Result<T, ImportError>) -> String {
    match result {
        Err(ImportError::InvalidInput(message)) => message,
        other => panic!("expected InvalidInput, got {other:?}"),
    }
}

#[track_caller]
fn expect_too_large<T: std::fmt::Debug>(result: Result<T, ImportError>) -> String {
    match result {
        Err(ImportError::TooLarge(message)) => message,
        other => panic!("expected TooLarge, got {other:?}"),
    }
}
