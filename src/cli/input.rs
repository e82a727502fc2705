//! Reads files and standard input. Commands do so before they connect, because the other end of a pipe may be a command
//! that needs the same data directory.

use super::args::IdOrStdin;
use crate::error::{CliError, Result};
use indexmap::IndexSet;
use std::fs::File;
use std::hash::Hash;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::str::FromStr;
use turno_types::id::ParseIdError;

/// Far more than a prompt or a list of ids, and far less than the machine's memory.
const MAX_TEXT_BYTES: u64 = 128 << 20;

/// Returns the distinct ids, in the order given.
pub async fn read_ids<T: FromStr<Err = ParseIdError> + Hash + Eq>(arguments: Vec<IdOrStdin<T>>) -> Result<Vec<T>> {
    let mut ids = IndexSet::new();
    for argument in arguments {
        match argument {
            IdOrStdin::Id(id) => drop(ids.insert(id)),
            IdOrStdin::Stdin => {
                for word in read_text(Path::new("-")).await?.split_whitespace() {
                    ids.insert(word.parse().map_err(CliError::usage)?);
                }
            }
        }
    }
    Ok(ids.into_iter().collect())
}

/// `-` is standard input.
pub async fn read_text(path: &Path) -> Result<String> {
    read_with(path, |file| {
        let mut text = String::new();
        if file.take(MAX_TEXT_BYTES + 1).read_to_string(&mut text)? as u64 > MAX_TEXT_BYTES {
            return Err(build_size_error(MAX_TEXT_BYTES));
        }
        Ok(text.trim_start_matches('\u{feff}').trim_end().to_owned())
    })
    .await
}

/// Opens a seekable file of at most `max_bytes`. Standard input or a pipe is first copied to a temporary file.
pub async fn open_seekable_file(path: &Path, max_bytes: u64) -> Result<File> {
    let is_stdin = path == "-";
    read_with(path, move |mut file| {
        if is_stdin || !file.metadata()?.is_file() {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut file.take(max_bytes + 1), &mut copy)?;
            file = copy;
        }
        if file.metadata()?.len() > max_bytes { Err(build_size_error(max_bytes)) } else { Ok(file) }
    })
    .await
}

pub async fn read_with<T: Send + 'static>(
    path: &Path,
    read: impl FnOnce(File) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let source = path.to_owned();
    let open = move || {
        if source == *"-" { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(source) }
    };
    let read = tokio::task::spawn_blocking(|| read(open()?)).await.map_err(io::Error::from).flatten();
    read.map_err(CliError::map_file_error("read", if path == "-" { Path::new("standard input") } else { path }))
}

fn build_size_error(max_bytes: u64) -> io::Error {
    io::Error::other(format!("it is larger than the limit of {}", indicatif::HumanBytes(max_bytes)))
}
