//! Reads a text file as UTF-8, with every line ending normalized to `\n`.

use super::ImportError;
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

const CHUNK_BYTES: usize = 64 << 10;
const PREFIX_BYTES: u64 = 16 << 10;
/// The detector is fast on ASCII and slow after the first non-ASCII byte, so it reads only this much from there.
const MAX_SAMPLE_BYTES: usize = 1 << 20;

/// A text file that can be read from its start repeatedly, by one reader at a time.
pub struct TextSource<'a> {
    file: &'a File,
    encoding: &'static Encoding,
}

impl<'a> TextSource<'a> {
    pub fn new(file: &'a File) -> Result<Self, ImportError> {
        Ok(Self { file, encoding: detect_encoding(file)? })
    }

    pub fn open_reader(&self) -> io::Result<TextReader<'a>> {
        let mut file = self.file;
        file.rewind()?;
        // UTF-8 passes through undecoded, so that an invalid byte is distinguishable from a literal U+FFFD.
        let decoder = DecodeReaderBytesBuilder::new()
            .encoding((self.encoding != UTF_8).then_some(self.encoding))
            .utf8_passthru(true)
            .strip_bom(true)
            .build(file);
        Ok(TextReader {
            decoder: BufReader::new(decoder),
            encoding: self.encoding,
            chunk: Vec::new(),
            offset: 0,
            follows_cr: false,
            line_number: 1,
        })
    }

    /// Returns the first [`PREFIX_BYTES`] of text, from which the format is detected.
    pub fn read_prefix(&self) -> io::Result<Vec<u8>> {
        let mut prefix = Vec::new();
        self.open_reader()?.take(PREFIX_BYTES).read_to_end(&mut prefix)?;
        Ok(prefix)
    }
}

/// Returns the encoding of the byte order mark, or else the detector's guess if that is UTF-8 or Windows-1252.
///
/// Other guesses are rejected, because a wrong one silently changes the text: `£20` is guessed to be `Ł20`.
fn detect_encoding(mut file: &File) -> Result<&'static Encoding, ImportError> {
    file.rewind()?;
    let mut reader = BufReader::with_capacity(CHUNK_BYTES, file);
    if let Some((encoding, _)) = Encoding::for_bom(reader.fill_buf()?) {
        return Ok(encoding);
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let mut sample_bytes = 0;
    while sample_bytes < MAX_SAMPLE_BYTES {
        let chunk = reader.fill_buf()?;
        let length = chunk.len();
        let has_seen_non_ascii = detector.feed(chunk, length == 0);
        if length == 0 {
            break;
        }
        if has_seen_non_ascii {
            sample_bytes += length;
        }
        reader.consume(length);
    }
    match detector.guess(None, Utf8Detection::Allow) {
        encoding if encoding == UTF_8 || encoding == WINDOWS_1252 => Ok(encoding),
        encoding => Err(ImportError::InvalidInput(format!(
            "the text may be windows-1252 or {}; save the file as UTF-8 (in Excel, \"CSV UTF-8\") or as XLSX",
            encoding.name()
        ))),
    }
}

/// Normalizes line endings, counts lines, and fails on malformed text.
pub struct TextReader<'a> {
    decoder: BufReader<DecodeReaderBytes<&'a File, Vec<u8>>>,
    encoding: &'static Encoding,
    chunk: Vec<u8>,
    /// The index in `chunk` of the next byte.
    offset: usize,
    follows_cr: bool,
    line_number: u32,
}

impl TextReader<'_> {
    /// Returns the line number of the next byte, counted from 1.
    pub fn get_line_number(&self) -> u32 {
        self.line_number
    }

    /// Consumes bytes while `should_skip` is true, and returns the next byte without consuming it.
    pub fn skip_and_peek(&mut self, should_skip: impl Fn(u8) -> bool) -> io::Result<Option<u8>> {
        loop {
            match self.fill_buf()?.first() {
                Some(&byte) if should_skip(byte) => self.consume(1),
                next => return Ok(next.copied()),
            }
        }
    }

    /// Replaces `chunk` with the next whole characters. Returns false at the end of the file.
    fn read_chunk(&mut self) -> io::Result<bool> {
        self.chunk.clear();
        self.offset = 0;
        if self.decoder.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut self.chunk)? == 0 {
            return Ok(false);
        }
        // A character that crosses the end of the chunk has up to 3 more continuation bytes.
        for _ in 0..3 {
            let Some(&byte @ 0x80..=0xBF) = self.decoder.fill_buf()?.first() else { break };
            self.chunk.push(byte);
            self.decoder.consume(1);
        }
        self.chunk.retain_mut(|byte| {
            let ends_crlf = self.follows_cr && *byte == b'\n';
            self.follows_cr = *byte == b'\r';
            if self.follows_cr {
                *byte = b'\n';
            }
            !ends_crlf
        });
        self.validate_chunk().map_err(io::Error::other)?;
        Ok(true)
    }

    fn validate_chunk(&self) -> Result<(), ImportError> {
        let malformed_offset = match str::from_utf8(&self.chunk) {
            Err(error) => Some(error.valid_up_to()),
            // The decoder substitutes U+FFFD for malformed input.
            Ok(text) if self.encoding != UTF_8 => text.find(char::REPLACEMENT_CHARACTER),
            Ok(_) => None,
        };
        let Some(offset) = malformed_offset else { return Ok(()) };
        let line_number = self.line_number + count_newlines(&self.chunk[..offset]);
        Err(ImportError::InvalidInput(format!(
            "line {line_number} is not {}, unlike the text before it; save the file again as UTF-8",
            self.encoding.name()
        )))
    }
}

impl BufRead for TextReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.offset == self.chunk.len() && self.read_chunk()? {}
        Ok(&self.chunk[self.offset..])
    }

    fn consume(&mut self, byte_count: usize) {
        self.line_number += count_newlines(&self.chunk[self.offset..][..byte_count]);
        self.offset += byte_count;
    }
}

impl Read for TextReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.fill_buf()?.read(buffer)?;
        self.consume(byte_count);
        Ok(byte_count)
    }
}

fn count_newlines(text: &[u8]) -> u32 {
    text.iter().filter(|&&byte| byte == b'\n').count() as u32
}
