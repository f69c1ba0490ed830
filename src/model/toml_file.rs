//! The one reader of TOML that people write.

use std::mem;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::Invalid;
use super::text::{closest, decode, is_odd_space, plain_spaces, printable, tidy};

/// Spaces count in the values of these keys: a measured command line, and a program's arguments.
const VERBATIM: [&str; 2] = ["cmdline", "command"];
const CURLY_QUOTES: [char; 4] = ['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'];

/// Parses a TOML file. An error names the line, but does not show it: the wrong file may hold a secret.
pub fn parse_toml<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Invalid> {
    let text = decode(bytes)?;
    T::deserialize(Deserializer::from(root(&text)?)).map_err(|error| {
        let cause = error.message();
        located(&error, &text, &with_advice(cause).unwrap_or_else(|| cause.to_owned()))
    })
}

/// Like [`parse_toml`], with any kind of space taken for the plain one. It is for files that have no verbatim value.
pub fn parse_pasted_toml<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Invalid> {
    parse_toml(plain_spaces(&decode(bytes)?).as_bytes())
}

/// Adds the line of the key at `path` to what a later check found wrong with it.
pub(super) fn at_key(bytes: &[u8], path: &[&str], cause: Invalid) -> Invalid {
    let find = || {
        let (text, (first, rest)) = (decode(bytes).ok()?, path.split_first()?);
        let top = DeValue::Table(root(&text).ok()?.into_inner());
        let value = rest.iter().try_fold(top.get(*first)?, |value, key| value.get_ref().get(*key))?;
        Some(line_at(&text, value.span().start))
    };
    match find() {
        Some(line) => Invalid(format!("line {line}: {cause}")),
        None => cause,
    }
}

fn root(text: &str) -> Result<Spanned<DeTable<'_>>, Invalid> {
    let mut root = DeTable::parse(text).map_err(|error| {
        let line = error.span().and_then(|span| text.lines().nth(line_at(text, span.start) - 1));
        let advice = line.and_then(look_alike).unwrap_or_default();
        located(&error, text, &format!("{}{advice}", error.message()))
    })?;
    tidy_table(root.get_mut(), text)?;
    Ok(root)
}

/// Advice on a character that an editor shows like one of TOML's own, or not at all.
fn look_alike(line: &str) -> Option<String> {
    if line.contains(CURLY_QUOTES) {
        return Some("; replace its curly quotes with straight ones".into());
    }
    let odd = line.chars().find(|c| is_odd_space(*c))?;
    Some(format!("; it has U+{:04X}, a blank that is no plain space, so type the line again", u32::from(odd)))
}

fn tidy_table(table: &mut DeTable<'_>, text: &str) -> Result<(), Invalid> {
    for (key, mut value) in mem::take(table) {
        let (name, span) = (tidy(key.get_ref()), key.span());
        if !VERBATIM.contains(&name.as_str()) {
            tidy_value(value.get_mut(), text)?;
        }
        let start = span.start;
        if table.insert(Spanned::new(span, name.into()), value).is_some() {
            let line = line_at(text, start);
            return Err(Invalid(format!("line {line}: another key differs from this only in spaces; remove one")));
        }
    }
    Ok(())
}

fn tidy_value(value: &mut DeValue<'_>, text: &str) -> Result<(), Invalid> {
    match value {
        DeValue::String(string) => *string = tidy(string).into(),
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| tidy_value(item.get_mut(), text))?,
        DeValue::Table(table) => tidy_table(table, text)?,
        _ => {}
    }
    Ok(())
}

/// serde gives the names that it expected only as part of its message.
fn with_advice(cause: &str) -> Option<String> {
    if cause.ends_with("`, expected a string") {
        return Some(format!("{cause}; put the value in quotes"));
    }
    let (unknown, expected) = cause.rsplit_once("`, expected ")?;
    let written = unknown.strip_prefix("unknown field `").or(unknown.strip_prefix("unknown variant `"))?;
    let meant = closest(written, expected.split('`').skip(1).step_by(2))?;
    Some(format!("{unknown}`; did you mean `{meant}`?"))
}

fn located(error: &toml::de::Error, text: &str, cause: &str) -> Invalid {
    let cause = printable(cause);
    match error.span().filter(|span| span.end > 0) {
        Some(span) => Invalid(format!("line {}: {cause}", line_at(text, span.start))),
        None => Invalid(cause),
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spaces_stay_only_where_they_count() {
        let read: toml::Table = parse_toml("a = ' x '\ncmdline = 'x\u{a0}y '\ncommand = [' x']".as_bytes()).unwrap();
        assert_eq!(read, toml::from_str::<toml::Table>("a = 'x'\ncmdline = 'x\u{a0}y '\ncommand = [' x']").unwrap());
    }

    #[test]
    fn an_error_names_its_line_and_trimming_a_key_never_drops_another() {
        for (text, start) in [("a = 1\nb = \n", "line 2: "), ("a = 1\n'a ' = 2", "line 2: another key")] {
            let error = parse_toml::<toml::Table>(text.as_bytes()).unwrap_err();
            assert!(error.0.starts_with(start), "{error}");
        }
    }
}
