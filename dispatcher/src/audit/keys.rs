//! The signing key, which is never in the store, and the trusted public keys.

use crate::auth::load_or_create_secret;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use hex::FromHex;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use turno_config::{AuditConfig, ConfigError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PublicKey(#[serde(with = "hex")] pub [u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a public key is 64 hexadecimal digits")]
pub struct ParsePublicKeyError;

impl FromStr for PublicKey {
    type Err = ParsePublicKeyError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        FromHex::from_hex(text.trim()).map(Self).map_err(|_| ParsePublicKeyError)
    }
}

pub(crate) struct AuditSigner(SigningKey);

impl AuditSigner {
    /// Creates `audit.key_file` if it does not exist.
    pub fn load_or_create(config: &AuditConfig) -> Result<Self, ConfigError> {
        let seed = FromHex::from_hex(load_or_create_secret(&config.key_file)?.expose_secret()).map_err(|_| {
            let file = config.key_file.display();
            ConfigError(format!("{file} is not a signing key; make one with `openssl rand -hex 32`"))
        })?;
        Ok(Self(SigningKey::from_bytes(&seed)))
    }

    pub fn get_public_key(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    /// `domain` prevents a signature of one kind of message from being valid for another.
    pub fn sign_message(&self, domain: &str, payload: &[u8]) -> [u8; 64] {
        self.0.sign(&[domain.as_bytes(), payload].concat()).to_bytes()
    }
}

/// Returns the public half of the signing key, if this machine has one.
pub fn load_public_key(config: &AuditConfig) -> Result<Option<PublicKey>, ConfigError> {
    config.key_file.exists().then(|| Ok(AuditSigner::load_or_create(config)?.get_public_key())).transpose()
}

#[derive(Clone, Debug)]
pub struct TrustedKeys(pub Vec<PublicKey>);

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum VerificationError {
    #[error("is signed with the key {0}, which is not trusted here")]
    UntrustedKey(PublicKey),
    #[error("has a signature that does not match it")]
    InvalidSignature,
}

impl TrustedKeys {
    pub fn from_config(config: &AuditConfig) -> Result<Self, ConfigError> {
        Ok(Self(config.public_keys.iter().copied().map(PublicKey).chain(load_public_key(config)?).collect()))
    }

    pub(crate) fn verify_signature(
        &self,
        domain: &str,
        payload: &[u8],
        key: PublicKey,
        signature: &[u8; 64],
    ) -> Result<(), VerificationError> {
        if !self.0.contains(&key) {
            return Err(VerificationError::UntrustedKey(key));
        }
        let message = [domain.as_bytes(), payload].concat();
        let signature = Signature::from_bytes(signature);
        let result = VerifyingKey::from_bytes(&key.0).and_then(|key| key.verify_strict(&message, &signature));
        result.map_err(|_| VerificationError::InvalidSignature)
    }
}
