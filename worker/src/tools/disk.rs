//! File system helpers for the tools that write files.

use rustix::io::Errno;
use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use turno_types::tool::{ToolError, ToolErrorKind};

/// Creates the file and its directories where they are missing. They hold customer text, so only the owner gets access.
pub fn open_file(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let missing: Vec<_> = get_parent_directory(path).ancestors().take_while(|directory| !directory.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(get_parent_directory(path))?;
    missing.into_iter().try_for_each(sync_parent_directory)?;
    options.create(true).mode(0o600).open(path)
}

/// Syncs the directory entry of `path`, without which a new file can be lost in a power failure.
pub fn sync_parent_directory(path: &Path) -> io::Result<()> {
    File::open(get_parent_directory(path))?.sync_all()
}

pub fn map_write_error(kind: ToolErrorKind, path: &Path) -> impl FnOnce(io::Error) -> ToolError {
    move |error| kind.with_message(format!("cannot write {}: {error}", path.display()))
}

/// For an error that left nothing written. Running out of descriptors, memory or disk space is transient.
pub fn convert_unwritten_error(path: &Path, error: io::Error) -> ToolError {
    let kind = match Errno::from_io_error(&error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOSPC | Errno::DQUOT) => ToolErrorKind::NotSent,
        _ => ToolErrorKind::Rejected,
    };
    map_write_error(kind, path)(error)
}

/// Checks that `path` can be written or created, without doing so.
pub fn check_writable(path: &Path) -> Result<String, ToolError> {
    let nearest = path.ancestors().find(|path| path.exists()).unwrap_or(path);
    match rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK) {
        Ok(()) if nearest == path || nearest.is_dir() => Ok(format!("can write {}", path.display())),
        Ok(()) => Err(ToolErrorKind::Rejected
            .with_message(format!("{} is a file, not a directory; choose another path", nearest.display()))),
        Err(error) => Err(ToolErrorKind::Rejected
            .with_message(format!("cannot write {}: {error}; change its permissions or the path", nearest.display()))),
    }
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resource_exhaustion_is_retried_and_a_denied_permission_is_final() {
        let get_kind = |errno: Errno| convert_unwritten_error(Path::new("notes"), errno.into()).kind;
        assert_eq!([Errno::MFILE, Errno::NOSPC].map(get_kind), [ToolErrorKind::NotSent; 2]);
        assert_eq!(get_kind(Errno::ACCESS), ToolErrorKind::Rejected);
    }
}
