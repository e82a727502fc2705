//! Writes an export or an archive: event lines, interleaved with a chain of signed statements that cover them.

use super::checkpoint::JournalHead;
use super::keys::{AuditSigner, PublicKey};
use super::wire::{AuditFileHeader, AuditReport, IntegrityViolation};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest as _, Sha256};
use turno_types::digest::Digest;
use turno_types::id::LogId;

pub const FORMAT_VERSION: u8 = 1;
pub const SIGNATURE_DOMAIN: &str = "turno audit file\n";
/// The maximum number of journals per section, which bounds the memory of a verifier.
pub const MAX_SECTION_JOURNALS: usize = 256;
/// Every statement line starts with this, and no event line does.
pub const STATEMENT_PREFIX: &str = r#"{"kind":"seal","#;

#[derive(Serialize, Deserialize)]
pub struct SignedStatement<'a> {
    pub kind: &'a str,
    pub key: PublicKey,
    #[serde(with = "hex")]
    pub signature: [u8; 64],
    /// A [`ChainedStatement`].
    pub signed: &'a RawValue,
}

#[derive(Serialize, Deserialize)]
pub struct ChainedStatement {
    /// The SHA-256 of the previous statement's line, or zeros in the first statement.
    #[serde(rename = "previous")]
    pub previous_hash: Digest,
    #[serde(flatten)]
    pub statement: Statement,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Statement {
    #[serde(rename = "opening")]
    Header(AuditFileHeader),
    /// A [`JournalHead`] over the lines of each journal since the last statement. It is base64, so that a task can
    /// still be identified after every line containing its id has been removed.
    Section(String),
    /// The integrity violations found in the store itself.
    #[serde(rename = "closing")]
    Trailer { fault_count: u64, faults: Vec<IntegrityViolation> },
}

pub struct AuditFileWriter<'a> {
    signer: &'a AuditSigner,
    previous_hash: Digest,
    section: Vec<u8>,
    output: Vec<u8>,
}

impl<'a> AuditFileWriter<'a> {
    pub fn new(signer: &'a AuditSigner, header: AuditFileHeader) -> Self {
        let mut writer = Self { signer, previous_hash: Digest::default(), section: Vec::new(), output: Vec::new() };
        writer.write_statement(Statement::Header(header));
        writer
    }

    /// Journals must come in the order of their ids.
    pub fn write_journal(&mut self, log: LogId, lines: &[u8]) {
        let length = lines.iter().filter(|byte| **byte == b'\n').count() as u32;
        if length > 0 {
            self.output.extend(lines);
            self.section.extend(JournalHead { log, length, hash: Sha256::digest(lines).into() }.to_bytes());
        }
        if self.section.len() == MAX_SECTION_JOURNALS * JournalHead::ENCODED_LENGTH {
            self.end_section();
        }
    }

    /// Returns the bytes written since the last call.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    pub fn finish_file(mut self, AuditReport { fault_count, faults, .. }: AuditReport) -> Vec<u8> {
        if !self.section.is_empty() {
            self.end_section();
        }
        self.write_statement(Statement::Trailer { fault_count, faults });
        self.output
    }

    fn end_section(&mut self) {
        let encoded_heads = BASE64_STANDARD.encode(std::mem::take(&mut self.section));
        self.write_statement(Statement::Section(encoded_heads));
    }

    fn write_statement(&mut self, statement: Statement) {
        let chained =
            serde_json::value::to_raw_value(&ChainedStatement { previous_hash: self.previous_hash, statement });
        let signed = &*chained.expect("a statement has string keys");
        let signature = self.signer.sign_message(SIGNATURE_DOMAIN, signed.get().as_bytes());
        let line = SignedStatement { kind: "seal", key: self.signer.get_public_key(), signature, signed }.to_line();
        self.previous_hash = Digest(Sha256::digest(&line).into());
        self.output.extend(line.into_iter().chain(*b"\n"));
    }
}

impl SignedStatement<'_> {
    pub fn to_line(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a statement has string keys")
    }
}
