//! The files of `examples/`, embedded in the binary for `init` and `demo`.

use crate::error::{CliError, Result};
use std::fs;
use std::path::Path;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Example {
    /// A shop's support agent, with a database, rules, approvals and a file of tickets
    Support,
    /// An assistant with a calculator and a note file
    Notes,
}

pub const SUPPORT_CONFIG: &str = include_str!("../examples/support/turno.toml");
const SHOP_SQL: &str = include_str!("../examples/support/shop.sql");

impl Example {
    /// Returns the names of the created files. Fails if any of them exists.
    pub fn write_files(self, directory: &Path) -> Result<Vec<&'static str>> {
        let (texts, database): (&[_], _) = match self {
            Self::Notes => (&[("turno.toml", include_str!("../examples/notes/turno.toml"))], None),
            Self::Support => (
                &[
                    ("turno.toml", SUPPORT_CONFIG),
                    ("tickets.csv", include_str!("../examples/support/tickets.csv")),
                    ("shop.sql", SHOP_SQL),
                ],
                Some("shop.db"),
            ),
        };
        let names: Vec<_> = texts.iter().map(|(name, _)| *name).chain(database).collect();
        if let Some(existing) =
            names.iter().map(|name| directory.join(name)).find(|path| path.symlink_metadata().is_ok())
        {
            return Err(CliError::usage(format!("{} exists already; name another directory", existing.display())));
        }

        fs::create_dir_all(directory).map_err(CliError::map_file_error("create", directory))?;
        for (name, text) in texts {
            let path = directory.join(name);
            fs::write(&path, text).map_err(CliError::map_file_error("write", &path))?;
        }
        // Built from SQL, because running the example in the source tree modifies the database there.
        if let Some(path) = database.map(|name| directory.join(name)) {
            rusqlite::Connection::open(&path)
                .and_then(|connection| connection.execute_batch(&format!("BEGIN;\n{SHOP_SQL}\nCOMMIT;")))
                .map_err(CliError::map_file_error("write", &path))?;
        }
        Ok(names)
    }
}
