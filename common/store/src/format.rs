//! The version of the stored data.

use crate::error::{Result, StoreError};

/// The version of everything that is stored. A store with a newer version is rejected.
pub const FORMAT_VERSION: u8 = 1;

pub fn check_format_version(version: i64) -> Result<()> {
    if version > FORMAT_VERSION.into() {
        return Err(StoreError::Incompatible(format!(
            "the store is in format {version}, and this release reads formats up to {FORMAT_VERSION}; upgrade Turno"
        )));
    }
    Ok(())
}
