//! Figures that come from constants. A page writes one as a link to its file, with its name as the title.

use std::fs;
use std::path::Path;

use super::page::Page;

const BYTES: [(&str, u64); 4] = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];
const MILLISECONDS: [(&str, u64); 5] =
    [("days", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000), ("ms", 1)];
const DURATIONS: [(&str, u64); 4] = [("millis", 1), ("secs", 1000), ("mins", 60_000), ("hours", 3_600_000)];

#[derive(Debug, PartialEq)]
pub enum Value {
    Number(u64),
    Milliseconds(u64),
}

pub fn with_current_figures(page: &Page) -> String {
    let mut text = page.text.clone();
    for link in page.links.iter().filter(|link| !link.title.is_empty()) {
        let figure = match constant(&page.file_of(link).unwrap(), &link.title) {
            // Only the page says whether a number counts bytes.
            Value::Number(bytes) if link.text.ends_with('B') => in_units(bytes, &BYTES),
            Value::Number(number) => with_commas(number),
            Value::Milliseconds(time) => in_units(time, &MILLISECONDS),
        };
        let place = format!("({} \"{}\")", link.target, link.title);
        text = text.replace(&format!("[{}]{place}", link.text), &format!("[{figure}]{place}"));
    }
    text
}

/// The value of a constant, or of a field that is set to a duration.
pub fn constant(file: &Path, name: &str) -> Value {
    let source = fs::read_to_string(file).unwrap_or_default();
    value_in(&source, name).unwrap_or_else(|| panic!("{} has no figure {name}; mend the manual's link", file.display()))
}

fn value_in(source: &str, name: &str) -> Option<Value> {
    let expression = match source.split_once(&format!("const {name}: ")) {
        Some((_, rest)) => rest.split_once(" = ")?.1,
        None => &source[source.find(&format!(" {name}: Duration::"))? + name.len() + 3..],
    };
    let expression = expression.split([';', ')']).next()?;
    let Some(call) = expression.strip_prefix("Duration::from_") else {
        return number(source, expression).map(Value::Number);
    };
    let (unit, count) = call.split_once('(')?;
    let (_, factor) = DURATIONS.iter().find(|(name, _)| *name == unit)?;
    Some(Value::Milliseconds(number(source, count)? * factor))
}

/// Takes products and shifts, of literals and of the file's other constants.
fn number(source: &str, expression: &str) -> Option<u64> {
    let factor = |text: &str| match value_in(source, text) {
        Some(Value::Number(number)) => Some(number),
        _ => text.replace('_', "").parse().ok(),
    };
    let (product, shift) = expression.split_once(" << ").unwrap_or((expression, "0"));
    Some(product.split(" * ").map(factor).product::<Option<u64>>()? << factor(shift)?)
}

/// In the largest unit that leaves a whole number.
fn in_units(amount: u64, units: &[(&str, u64)]) -> String {
    let (unit, size) = units.iter().find(|(_, size)| amount.is_multiple_of(*size)).unwrap();
    format!("{} {unit}", with_commas(amount / size))
}

fn with_commas(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), number % 1000),
    }
}

#[test]
fn a_figure_is_read_from_its_own_constant() {
    let source = "const MIB: u64 = 1 << 20;\nconst MAX_BYTES: u64 = 16 * MIB;\nconst MAX: u32 = 1_000;\n\
                  const ODD: u32 = size_of::<u8>();\nSelf { lease: Duration::from_secs(10 * 60), }";
    assert_eq!(value_in(source, "MAX"), Some(Value::Number(1000)));
    assert_eq!(value_in(source, "MAX_BYTES"), Some(Value::Number(16 << 20)));
    assert_eq!(value_in(source, "lease"), Some(Value::Milliseconds(600_000)));
    assert_eq!((value_in(source, "ODD"), value_in(source, "BYTES")), (None, None));
    assert_eq!([in_units(150_000, &MILLISECONDS), in_units(3 << 19, &BYTES)], ["150 s", "1,536 KiB"]);
}
