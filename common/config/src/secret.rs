//! Configuration strings with references to environment variables or files, resolved on use.

use super::ConfigError;
use crate::reference::{MalformedReference, OPENING, Reference, TextSyntax, Token, split_references};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, fmt, fs, io};

/// A string that may reference environment variables or files. Only a process that uses it resolves it.
#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", description = "Text in which ${NAME} reads the environment and ${file:PATH} reads a file.")]
pub struct Secret(Arc<[Part]>);

enum Part {
    Literal(SecretString),
    Variable { name: String, default: Option<SecretString> },
    File { path: PathBuf, cache: Mutex<Option<(FileVersion, SecretString)>> },
}

/// The modification time and length of a file.
type FileVersion = (SystemTime, u64);

thread_local! {
    /// Serde passes no context to a deserializer, and secrets occur at every depth of a configuration.
    static BASE_DIRECTORY: RefCell<PathBuf> = const { RefCell::new(PathBuf::new()) };
}

/// Runs `parse`, resolving the relative file paths of its secrets against `directory`.
pub(super) fn with_base_directory<T>(directory: &Path, parse: impl FnOnce() -> T) -> T {
    let previous = BASE_DIRECTORY.replace(directory.into());
    let parsed = parse();
    BASE_DIRECTORY.set(previous);
    parsed
}

impl Secret {
    pub(crate) fn from_reference(reference: Reference) -> Self {
        Self([Part::from_reference(reference)].into())
    }

    /// Reads a file again when it has changed. The error names what is missing.
    pub fn resolve_text(&self) -> Result<SecretString, ConfigError> {
        let mut text = String::new();
        for part in self.0.iter() {
            text.push_str(part.resolve_text()?.expose_secret());
        }
        Ok(text.into())
    }

    /// Returns the value of each `${...}`, for redaction.
    pub fn resolve_references(&self) -> Result<Vec<SecretString>, ConfigError> {
        self.0.iter().filter(|part| !matches!(part, Part::Literal(_))).map(Part::resolve_text).collect()
    }

    /// Returns the text if it contains no reference.
    pub(crate) fn as_literal(&self) -> Option<&str> {
        match &*self.0 {
            [] => Some(""),
            [Part::Literal(text)] => Some(text.expose_secret()),
            _ => None,
        }
    }
}

impl FromStr for Secret {
    type Err = MalformedReference;

    fn from_str(source: &str) -> Result<Self, Self::Err> {
        let mut parts = Vec::new();
        // Adjacent text is merged, so that a secret without references has at most one part.
        let mut literal = String::new();
        for token in split_references(source, TextSyntax::Literal)? {
            match token {
                Token::Text(text) => literal.push_str(text),
                Token::EscapedOpening => literal.push_str(OPENING),
                Token::Reference(reference) => {
                    parts.extend((!literal.is_empty()).then(|| Part::Literal(std::mem::take(&mut literal).into())));
                    parts.push(Part::from_reference(reference));
                }
            }
        }
        parts.extend((!literal.is_empty()).then(|| Part::Literal(literal.into())));
        Ok(Self(parts.into()))
    }
}

impl TryFrom<String> for Secret {
    type Error = MalformedReference;

    fn try_from(source: String) -> Result<Self, Self::Error> {
        source.parse()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl Part {
    fn from_reference(reference: Reference) -> Self {
        match reference {
            Reference::Variable { name, default } => {
                Self::Variable { name: name.into(), default: default.map(Into::into) }
            }
            Reference::File { path } => Self::File {
                path: BASE_DIRECTORY.with_borrow(|directory| directory.join(path)),
                cache: Mutex::default(),
            },
        }
    }

    fn resolve_text(&self) -> Result<SecretString, ConfigError> {
        match self {
            Self::Literal(text) => Ok(text.clone()),
            Self::Variable { name, default } => {
                let value = env::var(name).ok().filter(|value| !value.is_empty()).map(SecretString::from);
                value.or_else(|| default.clone()).ok_or_else(|| {
                    ConfigError(format!("the environment variable {name} is not set, or is empty; export it"))
                })
            }
            Self::File { path, cache } => read_secret_file(path, &mut cache.lock())
                .map_err(|error| ConfigError(format!("cannot read the secret in {}: {error}", path.display()))),
        }
    }
}

fn read_secret_file(path: &Path, cache: &mut Option<(FileVersion, SecretString)>) -> io::Result<SecretString> {
    let metadata = fs::metadata(path)?;
    let version = (metadata.modified()?, metadata.len());
    if let Some((_, value)) = cache.as_ref().filter(|(cached_version, _)| *cached_version == version) {
        return Ok(value.clone());
    }
    let value = SecretString::from(super::read_text_file(path)?.trim_end_matches(['\r', '\n']));
    if value.expose_secret().is_empty() {
        return Err(io::Error::other("the file is empty"));
    }
    // Modification times are coarse, so a recently changed file can change again with the same version.
    let is_cacheable = version.0.elapsed().is_ok_and(|age| age > Duration::from_secs(2));
    *cache = is_cacheable.then(|| (version, value.clone()));
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_source(text: &str) -> Result<String, ConfigError> {
        let value = text.parse::<Secret>().unwrap().resolve_text()?;
        Ok(value.expose_secret().into())
    }

    #[test]
    fn reads_the_environment() {
        let secret: Secret = "Bearer ${CARGO_PKG_NAME}!".parse().unwrap();
        assert_eq!(secret.resolve_text().unwrap().expose_secret(), "Bearer turno-config!");
        assert_eq!(secret.resolve_references().unwrap()[0].expose_secret(), "turno-config");
        assert_eq!(secret.as_literal(), None);
        assert_eq!(resolve_source("${TURNO_NEVER_SET:-http://a}").unwrap(), "http://a");
        assert!(resolve_source("${TURNO_NEVER_SET}").unwrap_err().0.contains("TURNO_NEVER_SET is not set"));
    }

    #[test]
    fn other_dollars_are_text() {
        assert_eq!(resolve_source("pa$$word$ $${HOME}").unwrap(), "pa$$word$ ${HOME}");
        for malformed in ["${", "${}", "${A B}", "${file:}", "hunter2${x"] {
            assert_eq!(malformed.parse::<Secret>().unwrap_err(), MalformedReference);
        }
    }

    #[test]
    fn a_file_is_read_again_when_it_changes() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("key");
        let secret: Secret = with_base_directory(directory.path(), || "${file:key}".parse().unwrap());
        assert!(secret.resolve_text().unwrap_err().0.contains(path.to_str().unwrap()));

        fs::write(&path, "\u{feff}old\r\n").unwrap();
        fs::File::open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(secret.resolve_text().unwrap().expose_secret(), "old");
        for value in ["one", "two"] {
            fs::write(&path, format!("{value}\n")).unwrap();
            assert_eq!(secret.resolve_text().unwrap().expose_secret(), value);
        }
        fs::write(&path, "\n").unwrap();
        assert!(secret.resolve_text().unwrap_err().0.contains("empty"));
    }
}
