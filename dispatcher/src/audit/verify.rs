//! Checks an export or an archive, in one pass and with no store.

use super::checkpoint::JournalHead;
use super::file::{
    ChainedStatement, FORMAT_VERSION, MAX_SECTION_JOURNALS, SIGNATURE_DOMAIN, STATEMENT_PREFIX, SignedStatement,
    Statement,
};
use super::keys::{TrustedKeys, VerificationError};
use super::lines::LineOwner;
use super::wire::AuditReport;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest as _, Sha256};
use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};
use turno_types::digest::Digest;
use turno_types::id::LogId;

/// Far longer than any event.
const MAX_LINE_BYTES: u64 = 256 << 20;

/// Each message is reported after `line N`.
#[derive(Debug, thiserror::Error)]
enum LineError {
    #[error("comes after the closing seal")]
    AfterTrailer,
    #[error("is not the opening seal of an export or an archive")]
    MissingHeader,
    #[error("is not an event")]
    InvalidEvent,
    #[error("is a seal that has been changed")]
    InvalidStatement,
    #[error(transparent)]
    Signature(#[from] VerificationError),
    #[error("is in a format that this release cannot read; upgrade Turno")]
    UnsupportedFormat,
}

#[derive(Default)]
struct FileVerifier {
    report: AuditReport,
    line_number: u64,
    previous_hash: Digest,
    /// The journals since the last statement.
    section: BTreeMap<LogId, JournalLines>,
    last_log: Option<LogId>,
    has_trailer: bool,
}

#[derive(Default)]
struct JournalLines {
    count: u32,
    hasher: Sha256,
    is_out_of_order: bool,
}

/// Fails only on an I/O error. Integrity violations are in the report.
pub fn verify_file(mut file: impl BufRead, trusted_keys: &TrustedKeys) -> io::Result<AuditReport> {
    let mut verifier = FileVerifier::default();
    let mut buffer = Vec::new();
    while file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut buffer)? > 0 {
        verifier.line_number += 1;
        // An editor may have added a byte order mark, carriage returns or an empty line.
        let line = buffer.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&buffer).trim_ascii_end();
        if !line.is_empty()
            && let Err(problem) = verifier.verify_line(line, trusted_keys)
        {
            verifier.report.add_violation(None, format!("line {} {problem}", verifier.line_number));
            // Content outside the signed part cannot be verified.
            if verifier.report.file.is_none() || verifier.has_trailer {
                return Ok(verifier.report);
            }
        }
        buffer.clear();
    }
    if !verifier.has_trailer {
        verifier.report.add_violation(
            verifier.last_log,
            format!("the file is cut off at line {}, before its closing seal", verifier.line_number),
        );
    }
    Ok(verifier.report)
}

impl FileVerifier {
    fn verify_line(&mut self, line: &[u8], trusted_keys: &TrustedKeys) -> Result<(), LineError> {
        match (line.starts_with(STATEMENT_PREFIX.as_bytes()), self.report.file.is_some()) {
            _ if self.has_trailer => Err(LineError::AfterTrailer),
            (true, _) => self.verify_statement(line, trusted_keys).inspect_err(|_| self.section.clear()),
            (false, true) => self.add_event_line(line),
            (false, false) => Err(LineError::MissingHeader),
        }
    }

    fn add_event_line(&mut self, line: &[u8]) -> Result<(), LineError> {
        let log = serde_json::from_slice::<LineOwner>(line)
            .ok()
            .and_then(|owner| owner.to_log_id())
            .ok_or(LineError::InvalidEvent)?;
        if self.section.len() > 2 * MAX_SECTION_JOURNALS {
            self.verify_section(Vec::new());
        }
        let lines = self.section.entry(log).or_default();
        lines.is_out_of_order |= self.last_log.replace(log).is_some_and(|last_log| last_log > log);
        lines.count = lines.count.saturating_add(1);
        lines.hasher.update(line);
        lines.hasher.update(b"\n");
        self.report.events += 1;
        Ok(())
    }

    fn verify_statement(&mut self, line: &[u8], trusted_keys: &TrustedKeys) -> Result<(), LineError> {
        let expected_hash = std::mem::replace(&mut self.previous_hash, Digest(Sha256::digest(line).into()));
        // Re-serializing the statement proves that no unsigned field was added.
        let signed = serde_json::from_slice::<SignedStatement>(line).ok().filter(|signed| signed.to_line() == line);
        let SignedStatement { key, signature, signed, .. } = signed.ok_or(LineError::InvalidStatement)?;
        trusted_keys.verify_signature(SIGNATURE_DOMAIN, signed.get().as_bytes(), key, &signature)?;
        let ChainedStatement { previous_hash, statement } =
            serde_json::from_str(signed.get()).map_err(|_| LineError::UnsupportedFormat)?;
        if previous_hash != expected_hash {
            let problem =
                format!("before the seal on line {}, a part of the file is missing or out of order", self.line_number);
            self.report.add_violation(self.section.keys().next().copied().or(self.last_log), problem);
        }
        match statement {
            Statement::Header(header) if header.format > FORMAT_VERSION => return Err(LineError::UnsupportedFormat),
            Statement::Header(header) => _ = self.report.file.get_or_insert(header),
            Statement::Section(heads) => self.verify_section(JournalHead::parse_all(
                &BASE64_STANDARD.decode(heads).map_err(|_| LineError::UnsupportedFormat)?,
            )),
            Statement::Trailer { fault_count, mut faults } => {
                self.verify_section(Vec::new());
                faults.iter_mut().for_each(|violation| violation.problem.insert_str(0, "in the store, "));
                self.report.faults.extend(faults);
                self.report.fault_count += fault_count;
                self.has_trailer = true;
            }
        }
        Ok(())
    }

    fn verify_section(&mut self, heads: Vec<JournalHead>) {
        for JournalHead { log, length, hash } in heads {
            self.report.journals += 1;
            let JournalLines { count, hasher, is_out_of_order } = self.section.remove(&log).unwrap_or_default();
            let problem = match count {
                0 => "all of its lines have been removed".into(),
                _ if count != length => format!("it has {count} lines, and {length} were signed"),
                _ if hasher.finalize()[..] != hash => "its lines have been changed or reordered".into(),
                _ if is_out_of_order => "its lines, or those just before them, have been moved".into(),
                _ => continue,
            };
            self.report.add_violation(Some(log), problem);
        }
        for log in std::mem::take(&mut self.section).into_keys() {
            self.report.add_violation(Some(log), "it has lines that no seal covers");
        }
    }
}
