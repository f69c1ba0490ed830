//! Reads a file of manifests as `kubectl apply` does. Only the owner's machine reads YAML; a node gets JSON.

use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Error};

use super::Files;
use crate::Invalid;

/// A node's JSON parser takes 128 levels.
pub const MAX_DEPTH: usize = 100;
/// Of any one thing that the parser counts. Each takes a byte or more in JSON, so only aliases get a file this far.
const MAX_COUNT: usize = Files::MAX_BYTES;

/// The objects as one JSON list.
pub fn to_json(text: &str) -> Result<String, Invalid> {
    let mut objects = Vec::new();
    for document in documents(text)?.into_iter().filter(|document| !document.is_null()) {
        flatten(document, &mut objects);
    }
    Ok(Value::Array(objects).to_string())
}

fn documents(text: &str) -> Result<Vec<Value>, Invalid> {
    // JSON objects may follow each other with nothing between them, which is not YAML.
    if let Ok(stream) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(stream);
    }
    let options = serde_saphyr::options! {
        // `defaultMode: 0644`
        legacy_octal_numbers: true,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        bom_inside_document_as_content: true,
        emit_comments: false,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            flow_nesting_limit: MAX_COUNT,
            max_aliases: MAX_COUNT,
            max_anchors: MAX_COUNT,
            max_documents: MAX_COUNT,
            max_events: MAX_COUNT,
            max_merge_keys: MAX_COUNT,
            max_nodes: MAX_COUNT / 2,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let place = error.location().map(|place| format!("line {}: ", place.line())).unwrap_or_default();
        Invalid(format!("{place}{}", cause(&error)))
    })
}

/// The parser's own message quotes the text, which may be a Secret.
fn cause(error: &Error) -> String {
    match error {
        Error::AliasError { error, .. } => cause(error),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } | Error::AliasReplayStackDepthExceeded { .. } => {
            too_deep()
        }
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => format!(
            "with its aliases written out, this is over the limit of {} KiB; apply it with kubectl",
            Files::MAX_BYTES >> 10
        ),
        Error::UnknownAnchor { .. } => "this alias has no anchor before it in its document".into(),
        Error::NonFiniteFloat { .. } => "JSON has no such number; put it in quotes".into(),
        _ => "this is not valid YAML".into(),
    }
}

pub fn too_deep() -> String {
    format!("this is nested deeper than the limit of {MAX_DEPTH} levels; apply it with kubectl")
}

/// Whatever has `items` is a list, such as a `List` or a `ConfigMapList`.
fn flatten(mut document: Value, objects: &mut Vec<Value>) {
    let items = match document.get_mut("items") {
        Some(Value::Array(items)) => std::mem::take(items),
        Some(Value::Null) => Vec::new(),
        _ => return objects.push(document),
    };
    let kind = document["kind"].as_str().unwrap_or_default();
    for mut item in items {
        // The API server leaves both out of the items of a typed list.
        if item.is_object() && item["kind"].is_null() && item["apiVersion"].is_null() {
            item["kind"] = kind.strip_suffix("List").unwrap_or(kind).into();
            item["apiVersion"] = document["apiVersion"].clone();
        }
        flatten(item, objects);
    }
}
