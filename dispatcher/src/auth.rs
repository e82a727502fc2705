//! Authenticates callers. `services` checks their permissions.

use secrecy::{ExposeSecret, SecretString};
use std::io::{self, Write};
use std::sync::Arc;
use turno_config::{Config, ConfigError, UserConfig};
use turno_types::digest::Digest;

const MIN_TOKEN_LENGTH: usize = UserConfig::MIN_TOKEN_LENGTH;

#[derive(Clone, Debug)]
pub struct Caller {
    pub name: String,
    pub roles: Vec<String>,
}

pub struct UserRegistry {
    config: Arc<Config>,
    /// The digest of the owner's token, where the configuration names no users.
    owner: Option<Digest>,
}

impl UserRegistry {
    pub fn new(config: Arc<Config>) -> Result<Self, ConfigError> {
        let mut token_digests = Vec::new();
        for (name, token) in config.users.iter().filter_map(|(name, user)| Some((name, user.token.as_ref()?))) {
            let token =
                token.resolve_text().map_err(|error| ConfigError(format!("the token of user {name}: {error}")))?;
            if token.expose_secret().chars().count() < MIN_TOKEN_LENGTH {
                let problem = format!("the token of user {name} is shorter than {MIN_TOKEN_LENGTH} characters");
                return Err(ConfigError(format!("{problem}; make one with `openssl rand -hex 24`")));
            }
            if let Some((other, _)) = token_digests.iter().find(|(_, digest)| *digest == hash_token(&token)) {
                return Err(ConfigError(format!("users {other} and {name} have the same token; give each their own")));
            }
            token_digests.push((name, hash_token(&token)));
        }
        let owner = config.users.is_empty().then(|| load_owner_token(&config)).transpose()?;
        Ok(Self { owner: owner.as_ref().map(hash_token), config: config.clone() })
    }

    /// Tokens are read on each call, so that one in a file can be rotated. Only digests are compared, so timing reveals
    /// nothing about a token.
    pub fn find_by_token(&self, token: &str) -> Option<Caller> {
        let token_digest =
            (token.chars().count() >= MIN_TOKEN_LENGTH).then(|| Digest::from_parts(&[token.as_bytes()]))?;
        if self.owner == Some(token_digest) {
            return Some(build_owner());
        }
        self.find_user(|user| {
            user.token
                .as_ref()
                .and_then(|token| token.resolve_text().ok())
                .is_some_and(|token| hash_token(&token) == token_digest)
        })
    }

    /// Also returns the digest of the user's current token, so that rotating the token ends its sessions.
    pub(crate) fn find_by_name(&self, name: &str) -> Option<(Caller, Digest)> {
        if let Some(token) = self.owner {
            return Some((build_owner(), token));
        }
        let user = self.config.users.get(name)?;
        let token = hash_token(&user.token.as_ref()?.resolve_text().ok()?);
        Some((Caller { name: name.into(), roles: user.roles.clone() }, token))
    }

    /// `login` must have been authenticated by the broker.
    pub fn find_by_amqp_user(&self, login: &str) -> Option<Caller> {
        self.find_user(|user| user.amqp_user.as_deref() == Some(login))
    }

    fn find_user(&self, is_match: impl Fn(&UserConfig) -> bool) -> Option<Caller> {
        let (name, user) = self.config.users.iter().find(|(_, user)| is_match(user))?;
        Some(Caller { name: name.clone(), roles: user.roles.clone() })
    }
}

fn build_owner() -> Caller {
    Caller { name: "owner".into(), roles: vec!["admin".into()] }
}

fn hash_token(token: &SecretString) -> Digest {
    Digest::from_parts(&[token.expose_secret().as_bytes()])
}

/// The one token of a configuration that names no users.
pub fn load_owner_token(config: &Config) -> Result<SecretString, ConfigError> {
    load_or_create_secret(&config.backend.data_dir.join("owner-token"))
}

/// Reads a file of 32 random bytes in hexadecimal, which only its owner can read. The first process to need it makes it.
pub(crate) fn load_or_create_secret(path: &std::path::Path) -> Result<SecretString, ConfigError> {
    let read = || -> io::Result<String> {
        if let Some(directory) = path.parent().filter(|_| !path.exists()) {
            std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700)
                .recursive(true)
                .create(directory)?;
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            writeln!(file, "{}", hex::encode(rand::random::<[u8; 32]>()))?;
            file.as_file().sync_all()?;
            // If another process created the file first, its secret is used.
            _ = file.persist_noclobber(path);
        }
        std::fs::read_to_string(path)
    };
    read()
        .map(|text| text.trim().into())
        .map_err(|error| ConfigError(format!("cannot use {}: {error}", path.display())))
}
