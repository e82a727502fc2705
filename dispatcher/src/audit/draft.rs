//! Files with customer text that are still being written. They are private, and have no name until they are complete,
//! so a process that is killed leaves none behind.

use rustix::fs::{AtFlags, CWD, linkat};
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tempfile::{Builder, TempPath};

const DRAFT_PREFIX: &str = ".draft-";

/// Creates an unnamed file in `directory`, with mode 0600.
pub fn create_draft(directory: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(directory)?;
    // A file system that has no modes refuses this.
    _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

/// Creates a draft in `TMPDIR`, for data that never gets a name.
pub fn create_spill_file() -> io::Result<File> {
    create_draft(&tempfile::env::temp_dir())
}

/// A complete draft under a temporary name, which the caller replaces with the final one.
pub struct NamedDraft {
    pub path: TempPath,
    /// Keeps [`remove_abandoned_drafts`] from deleting it.
    _lock: File,
}

/// Syncs a file of [`create_draft`] and links it into `directory`. It is copied where the file system cannot link it.
pub fn name_draft(mut draft: File, directory: &Path) -> io::Result<NamedDraft> {
    let mut builder = Builder::new();
    builder.prefix(DRAFT_PREFIX);
    draft.lock()?;
    draft.sync_all()?;
    let descriptor_path = format!("/proc/self/fd/{}", draft.as_raw_fd());
    let link_draft = |path: &Path| Ok(linkat(CWD, &descriptor_path, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
    if let Ok(link) = builder.make_in(directory, link_draft) {
        return Ok(NamedDraft { path: link.into_temp_path(), _lock: draft });
    }
    let (mut copy, path) = builder.tempfile_in(directory)?.into_parts();
    copy.lock()?;
    draft.rewind()?;
    io::copy(&mut draft, &mut copy)?;
    copy.sync_all()?;
    Ok(NamedDraft { path, _lock: copy })
}

/// Deletes the drafts in `directory` that no process is writing: those of release 0.1.0, and interrupted copies.
pub fn remove_abandoned_drafts(directory: &Path) -> io::Result<()> {
    if !directory.is_dir() {
        return Ok(());
    }
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes()) {
            match remove_unless_locked(&entry.path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                result => result?,
            }
        }
    }
    Ok(())
}

fn remove_unless_locked(path: &Path) -> io::Result<()> {
    match File::open(path)?.try_lock_shared() {
        Ok(()) => fs::remove_file(path),
        Err(TryLockError::WouldBlock) => Ok(()),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
