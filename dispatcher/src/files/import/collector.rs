//! Collects rows of any format into a spool, or into a list of their errors.

use super::fields::{self, RawFields};
use super::{ImportError, MAX_BATCH_BYTES, MAX_COLUMNS, MAX_ROW_BYTES, MAX_ROWS, PROMPT_FIELD, RowLocation, Spool};
use super::{RowError, build_draft, check_size, format_name_list, quote_text};
use indexmap::IndexMap;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use tempfile::SpooledTempFile;
use turno_config::AgentConfig;
use turno_config::rules::find_field;
use turno_types::api;
use turno_types::digest::Digest;

const MAX_LISTED_ERRORS: usize = 20;
const MAX_ERROR_CHARS: usize = 1000;
const MAX_IN_MEMORY_BYTES: usize = 1 << 20;

/// A 16-byte digest prefix. One is kept in memory for each row, and one for each key.
type Fingerprint = [u8; 16];

/// Where a key first occurs.
#[derive(Clone, Copy)]
struct FirstOccurrence {
    location: RowLocation,
    source_row: u32,
    /// An index into [`RowCollector::fingerprints`].
    index: u32,
}

pub struct RowCollector<'a> {
    pub agent: &'a AgentConfig,
    key_column: Option<&'a str>,
    /// Maps each column name to its normalized form.
    columns: IndexMap<String, String>,
    header_location: Option<RowLocation>,
    has_own_prompts: bool,
    /// One for each row. Duplicates are included, so that the digest is the same with and without a key column.
    fingerprints: Vec<Fingerprint>,
    /// A hash map would need twice the memory as it grows.
    keys: BTreeMap<Fingerprint, FirstOccurrence>,
    last_source_row: u32,
    duplicate_count: u32,
    error_messages: Vec<String>,
    invalid_row_count: u32,
    spooled_bytes: u64,
    drafts: BufWriter<SpooledTempFile>,
}

impl<'a> RowCollector<'a> {
    pub fn new(agent: &'a AgentConfig, key_column: Option<&'a str>) -> Self {
        Self {
            agent,
            key_column,
            columns: IndexMap::new(),
            header_location: None,
            has_own_prompts: false,
            fingerprints: Vec::new(),
            keys: BTreeMap::new(),
            last_source_row: 0,
            duplicate_count: 0,
            error_messages: Vec::new(),
            invalid_row_count: 0,
            spooled_bytes: 0,
            drafts: BufWriter::with_capacity(64 << 10, SpooledTempFile::new(MAX_IN_MEMORY_BYTES)),
        }
    }

    /// Returns the columns from which the prompt and the key are built.
    pub fn list_required_columns(&self) -> Vec<&'a str> {
        let mut names = match &self.agent.prompt {
            Some(template) => template.get_variable_names().iter().map(String::as_str).collect(),
            None => vec![PROMPT_FIELD],
        };
        names.extend(
            self.key_column
                .filter(|key| names.iter().all(|name| fields::normalize_name(name) != fields::normalize_name(key))),
        );
        names
    }

    /// Replaces the columns seen in rows with a table's header, which also has the right order.
    pub fn set_header(&mut self, location: RowLocation, columns: impl Iterator<Item = String>) {
        self.header_location = Some(location);
        self.columns = columns.map(|name| (name.clone(), fields::normalize_name(&name))).collect();
    }

    /// Adds a row or its parse error. An invalid row is only recorded, so that one message can list them all. An error
    /// returned from here ends the import.
    pub fn add_row(&mut self, location: RowLocation, row: Result<api::Row, RowError>) -> Result<(), ImportError> {
        if self.fingerprints.len() as u32 + self.invalid_row_count == MAX_ROWS {
            return Err(ImportError::TooLarge(format!("there are more rows than the limit of {MAX_ROWS}")));
        }
        match row.map_err(ImportError::from).and_then(|row| self.append_row(location, row)) {
            Err(ImportError::InvalidInput(message)) => {
                self.invalid_row_count += 1;
                if self.error_messages.len() < MAX_LISTED_ERRORS {
                    self.error_messages.push(format!("{location}: {message:.MAX_ERROR_CHARS$}"));
                }
                Ok(())
            }
            Err(ImportError::TooLarge(message)) => Err(ImportError::TooLarge(format!("{location}: {message}"))),
            other => other,
        }
    }

    fn append_row(&mut self, location: RowLocation, mut row: api::Row) -> Result<(), ImportError> {
        let object = row.fields.get_or_insert_default().clone();
        check_size("the row", object.as_str().len(), MAX_ROW_BYTES)?;
        let members = fields::parse_fields(&object)?;
        for name in members.keys() {
            if !self.columns.contains_key(name) {
                self.columns.insert(name.clone(), fields::normalize_name(name));
            }
        }
        if self.columns.len() > MAX_COLUMNS {
            return Err(ImportError::TooLarge(format!("there are more columns than the limit of {MAX_COLUMNS}")));
        }
        // Computed before the key is extracted, so that `key_column` does not affect it.
        let fingerprint = self.compute_fingerprint(&row, &members);
        if let Some(column) = self.key_column {
            row.key = Some(extract_key(&members, column)?);
        }
        self.has_own_prompts |= row.prompt.is_some();
        // The elements of a JSON array can share a line, and still get distinct numbers.
        let source_row = location.get_row_number().max(self.last_source_row + 1);
        self.last_source_row = source_row;
        let mut draft = build_draft(self.agent, row)?;
        draft.source_row = Some(source_row);

        if let Some(key) = &draft.key {
            match self.keys.entry(Digest::from_parts(&[key.as_bytes()]).get_prefix()) {
                Entry::Vacant(entry) => {
                    entry.insert(FirstOccurrence { location, source_row, index: self.fingerprints.len() as u32 });
                }
                Entry::Occupied(entry) => {
                    let first = *entry.get();
                    if self.fingerprints[first.index as usize] != fingerprint {
                        return Err(ImportError::InvalidInput(format!(
                            "{} has the same key, {}, but differs",
                            first.location,
                            quote_text(key)
                        )));
                    }
                    self.duplicate_count += 1;
                    draft.duplicate_of_row = Some(first.source_row);
                }
            }
        }

        let mut line = serde_json::to_vec(&draft).map_err(io::Error::from)?;
        line.push(b'\n');
        self.spooled_bytes += line.len() as u64;
        if self.spooled_bytes > MAX_BATCH_BYTES {
            return Err(ImportError::exceeds_size("the batch", MAX_BATCH_BYTES));
        }
        self.drafts.write_all(&line)?;
        self.fingerprints.push(fingerprint);
        Ok(())
    }

    /// Ignores everything that saving the file in another format can change, because an unrecognized batch runs twice.
    fn compute_fingerprint(&self, row: &api::Row, members: &RawFields) -> Fingerprint {
        let mut cells: Vec<_> = members
            .iter()
            .map(|(name, value)| (&self.columns[name], fields::to_canonical_text(value)))
            .filter(|(_, value)| !value.is_empty())
            .collect();
        cells.sort_unstable();
        let key_and_prompt = [&row.key, &row.prompt].map(|text| text.as_deref().unwrap_or_default().as_bytes());
        let cells = cells.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        Digest::from_parts(&key_and_prompt.into_iter().chain(cells).collect::<Vec<_>>()).get_prefix()
    }

    pub fn into_spool(mut self, is_file: bool) -> Result<Spool, ImportError> {
        if self.invalid_row_count > 0 || self.fingerprints.is_empty() {
            return Err(ImportError::InvalidInput(
                self.describe_missing_columns().unwrap_or_else(|| self.describe_invalid_rows()),
            ));
        }
        // Otherwise the results would have no input column for rows that have only a prompt.
        if self.has_own_prompts && !self.columns.is_empty() {
            self.columns.entry(PROMPT_FIELD.into()).or_default();
        }
        let mut drafts = self.drafts.into_inner().map_err(io::IntoInnerError::into_error)?;
        drafts.rewind()?;
        self.fingerprints.sort_unstable();
        Ok(Spool {
            row_count: self.fingerprints.len() as u32 - self.duplicate_count,
            duplicate_count: self.duplicate_count,
            columns: self.columns.into_keys().collect(),
            digest: Digest::from_parts(&[self.fingerprints.as_flattened()]),
            has_keys: !self.keys.is_empty(),
            is_file,
            drafts: BufReader::with_capacity(64 << 10, drafts),
        })
    }

    /// A template variable can be optional, so a missing column is reported only if no row is valid.
    fn describe_missing_columns(&self) -> Option<String> {
        let mut missing = self.list_required_columns();
        missing.retain(|name| !self.columns.values().any(|column| *column == fields::normalize_name(name)));
        if missing.is_empty() || self.columns.is_empty() || !self.fingerprints.is_empty() {
            return None;
        }
        let header = self.header_location.map(|location| format!(" in the header on {location}")).unwrap_or_default();
        // If the column is optional, the first row failed for another reason, which is reported too.
        let first = self
            .error_messages
            .first()
            .filter(|message| !missing.iter().any(|name| message.contains(&quote_text(name))));
        let first = first.map(|message| format!("\n  {message}")).unwrap_or_default();
        let missing = format_name_list(missing);
        let actual = format_name_list(self.columns.keys());
        Some(format!("there is no column {missing}; the columns{header} are {actual}{first}"))
    }

    fn describe_invalid_rows(&self) -> String {
        let list = self.error_messages.join("\n  ");
        match self.invalid_row_count as usize {
            0 => "there are no rows".into(),
            1 => list,
            count @ ..=MAX_LISTED_ERRORS => format!("{count} rows are bad:\n  {list}"),
            count => format!("{count} rows are bad:\n  {list}\n  and {} more", count - MAX_LISTED_ERRORS),
        }
    }
}

pub fn extract_key(members: &RawFields, column: &str) -> Result<String, RowError> {
    let value = find_field(members, column).ok_or_else(|| RowError::MissingKey { column: column.into() })?;
    let key = fields::to_canonical_text(value);
    if value.get().starts_with(['{', '[']) {
        return Err(RowError::NonScalarKey { key });
    }
    // Distinct ids can round to the same key, which would make new rows look like duplicates.
    if key.contains("E+") && key.replace(',', ".").parse::<f64>().is_ok() {
        return Err(RowError::RoundedKey { key });
    }
    Ok(key)
}
