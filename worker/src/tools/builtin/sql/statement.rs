//! Splits a query into statements and numbers their parameters. Both databases read `$1`.

use crate::tools::error::SetupError;
use indexmap::IndexSet;

#[derive(Debug, PartialEq)]
pub struct Statement {
    pub text: String,
    /// The input field behind each of `$1`, `$2`...
    pub parameter_names: IndexSet<String>,
    /// Whether the number of rows that the database reports for it is of rows changed.
    pub changes_rows: bool,
}

pub fn split_statements(query: &str) -> Result<Vec<Statement>, SetupError> {
    let tokens: Vec<_> = split_tokens(query).collect();
    let statements = tokens.split(|token| *token == ";").filter_map(parse_statement).collect::<Result<Vec<_>, _>>()?;
    if statements.is_empty() { Err(SetupError::EmptyQuery) } else { Ok(statements) }
}

fn parse_statement(tokens: &[&str]) -> Option<Result<Statement, SetupError>> {
    let mut text = String::new();
    let mut parameter_names = IndexSet::new();
    let mut words = Vec::new();
    let mut depth = 0;
    for token in tokens {
        match token.as_bytes() {
            [b':', b'a'..=b'z' | b'A'..=b'Z' | b'_' | 128.., ..] => {
                text += &format!("${}", parameter_names.insert_full(token[1..].to_owned()).0 + 1);
                continue;
            }
            [b'$', b'0'..=b'9', ..] => return Some(Err(SetupError::PositionalParameter { token: (*token).into() })),
            b"(" => depth += 1,
            b")" => depth -= 1,
            _ if token.starts_with(is_word_character) => words.push((depth, token.to_ascii_lowercase())),
            _ => {}
        }
        text += token;
    }
    let (_, first) = words.first()?;
    if ["begin", "start", "commit", "end", "rollback", "abort"].contains(&first.as_str()) {
        return Some(Err(SetupError::TransactionStatement { statement: text.trim().into() }));
    }
    let mutating_verbs = ["insert", "update", "delete", "merge", "replace"];
    let mut outermost = words.iter().filter(|(depth, _)| *depth == 0).map(|(_, word)| word.as_str());
    let verb = outermost.find(|word| *word == "select" || mutating_verbs.contains(word));
    Some(Ok(Statement { text, parameter_names, changes_rows: verb.is_some_and(|verb| mutating_verbs.contains(&verb)) }))
}

fn is_word_character(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Words, parameters, quoted texts and comments, each whole, and single characters between them.
fn split_tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let find_end_after =
            |from: usize, end: &str| rest[from..].find(end).map_or(rest.len(), |offset| from + offset + end.len());
        let find_word_end =
            |from: usize| rest[from..].find(|c| !is_word_character(c)).map_or(rest.len(), |offset| from + offset);
        let length = match rest.as_bytes() {
            [b'\'' | b'"' | b'`', ..] => find_end_after(1, &rest[..1]),
            [b'E' | b'e', b'\'', text @ ..] => {
                let mut escaped = false;
                let is_closing_quote = |&byte: &u8| {
                    let was_escaped = std::mem::replace(&mut escaped, false);
                    escaped = byte == b'\\' && !was_escaped;
                    byte == b'\'' && !was_escaped
                };
                text.iter().position(is_closing_quote).map_or(rest.len(), |offset| offset + 3)
            }
            [b'-', b'-', ..] => find_end_after(2, "\n"),
            [b'/', b'*', ..] => find_end_after(2, "*/"),
            [b':', b':', ..] => 2,
            [b'$', ..] if rest[find_word_end(1)..].starts_with('$') => {
                find_end_after(find_word_end(1) + 1, &rest[..=find_word_end(1)])
            }
            [b':' | b'$', ..] => find_word_end(1),
            _ => find_word_end(0).max(rest.chars().next()?.len_utf8()),
        };
        let token = &rest[..length];
        rest = &rest[length..];
        Some(token)
    })
}

#[cfg(test)]
mod tests {
    use super::split_statements;

    #[test]
    fn only_real_parameters_and_semicolons_count() {
        let quoted = r#"':a;''' "b;:c" E'\';:d' $x$ :e; $x$ $$;$$ /* :f; */ -- :g;"#;
        let statements =
            split_statements(&format!("select :id::text, :año, :id {quoted}\n; delete from t where x=:año; -- end"));
        let [first, second] = statements.unwrap().try_into().unwrap();
        assert_eq!(first.text, format!("select $1::text, $2, $1 {quoted}\n"));
        assert!(first.parameter_names.iter().eq(["id", "año"]));
        assert_eq!(second.text, " delete from t where x=$1");
    }

    #[test]
    fn the_outermost_verb_says_whether_rows_change() {
        let changes = |query| split_statements(query).unwrap()[0].changes_rows;
        assert!(changes("WITH old AS (SELECT 1) UPDATE t SET x = 1"));
        assert!(changes("insert into t select 1"));
        assert!(!changes("select * from t for update"));
    }

    #[test]
    fn transaction_statements_positional_parameters_and_empty_queries_are_rejected() {
        assert!(split_statements("update t set x = 1; COMMIT").unwrap_err().to_string().contains("remove `COMMIT`"));
        assert!(split_statements("select $1").unwrap_err().to_string().contains(":name"));
        assert!(split_statements(" ; -- nothing").unwrap_err().to_string().contains("empty"));
    }
}
