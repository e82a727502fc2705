//! The parser of `${NAME}`, `${NAME:-DEFAULT}` and `${file:PATH}` references.

/// Starts a reference. With one more `$` before it, it is literal text.
pub(crate) const OPENING: &str = "${";

/// The error omits the text, which may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", "this `${` starts no reference; write `${NAME}`, `${file:PATH}`, or `$${` for a plain `${`")]
pub struct MalformedReference;

/// Whether the text around the references is literal or a template.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TextSyntax {
    Literal,
    /// `${{ input.amount }}` is a dollar sign and an expression, not a reference.
    Template,
}

pub(crate) enum Token<'a> {
    /// May be empty.
    Text(&'a str),
    /// `$${`, which stands for a literal [`OPENING`].
    EscapedOpening,
    Reference(Reference<'a>),
}

pub(crate) enum Reference<'a> {
    Variable { name: &'a str, default: Option<&'a str> },
    File { path: &'a str },
}

/// Splits `source` into text, escapes and references.
pub(crate) fn split_references(source: &str, syntax: TextSyntax) -> Result<Vec<Token<'_>>, MalformedReference> {
    let mut tokens = Vec::new();
    let mut remaining = source;
    while let Some(start) = find_opening(remaining, syntax) {
        let before = &remaining[..start];
        remaining = &remaining[start + OPENING.len()..];
        if let Some(before) = before.strip_suffix('$') {
            tokens.extend([Token::Text(before), Token::EscapedOpening]);
            continue;
        }
        let (body, after) = remaining.split_once('}').ok_or(MalformedReference)?;
        tokens.extend([Token::Text(before), Token::Reference(parse_reference(body)?)]);
        remaining = after;
    }
    tokens.push(Token::Text(remaining));
    Ok(tokens)
}

fn find_opening(text: &str, syntax: TextSyntax) -> Option<usize> {
    let mut offsets = text.match_indices(OPENING).map(|(offset, _)| offset);
    offsets.find(|offset| syntax == TextSyntax::Literal || !text[*offset..].starts_with("${{"))
}

/// Parses `body`, the text between the braces.
fn parse_reference(body: &str) -> Result<Reference<'_>, MalformedReference> {
    if let Some(path) = body.strip_prefix("file:").map(str::trim) {
        return if path.is_empty() { Err(MalformedReference) } else { Ok(Reference::File { path }) };
    }
    let (name, default) = body.split_once(":-").map_or((body, None), |(name, default)| (name, Some(default)));
    let name = name.trim();
    let is_valid = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_valid { Ok(Reference::Variable { name, default }) } else { Err(MalformedReference) }
}
