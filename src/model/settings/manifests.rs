//! The owner's manifests, read as `kubectl apply` reads them. Only the owner's machine reads YAML; a node gets JSON.

use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Error};

use super::{Files, Settings, is_plain};
use crate::Invalid;

const MAX_NAME_BYTES: usize = 253;
const EXTENSIONS: [&str; 3] = [".json", ".yaml", ".yml"];
/// A node's JSON parser takes 128 levels.
const MAX_DEPTH: usize = 100;
/// Of any one thing that the parser counts. Each takes a byte or more in JSON, so only aliases get a file this far.
const MAX_COUNT: usize = Files::MAX_BYTES;

/// It has no `Debug`, since it may be a Secret. All but its `name` is safe in a URL's path.
pub struct Object {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    pub body: Value,
}

impl Settings {
    /// Replaces each folder in `manifests` by the files in it that `kubectl apply` would take.
    ///
    /// `list` gives the names of a folder's files, and nothing for what is no folder.
    pub fn expand_folders(
        &mut self,
        list: impl Fn(&str) -> Result<Option<Vec<String>>, Invalid>,
    ) -> Result<(), Invalid> {
        for name in std::mem::take(&mut self.manifests) {
            let Some(mut files) = list(&name)? else {
                self.manifests.push(name);
                continue;
            };
            files.retain(|file| EXTENSIONS.iter().any(|extension| file.ends_with(extension)));
            if files.is_empty() {
                return Err(Invalid(format!("the folder {name} has no file that ends in {}", EXTENSIONS.join(", "))));
            }
            files.sort();
            self.manifests.extend(files.iter().map(|file| format!("{}/{file}", name.trim_end_matches('/'))));
        }
        Ok(())
    }

    /// The objects of all manifests, in order.
    pub fn objects(&self) -> Result<Vec<Object>, Invalid> {
        let mut all = Vec::new();
        for name in &self.manifests {
            all.extend(objects(self.files.get(name))?);
        }
        Ok(all)
    }
}

pub fn objects(json: &str) -> Result<Vec<Object>, Invalid> {
    let unreadable = || Invalid(if json.is_empty() { "its content is missing".into() } else { too_deep() });
    let bodies: Vec<Value> = serde_json::from_str(json).map_err(|_| unreadable())?;
    let object = |(index, body): (usize, Value)| {
        let field = |path: &str, is_valid: fn(&str) -> bool| {
            let text = body.pointer(path).and_then(Value::as_str).filter(|text| is_valid(text));
            let missing = || Invalid(format!("object {} has no valid {}", index + 1, path[1..].replace('/', ".")));
            text.map(str::to_owned).ok_or_else(missing)
        };
        let is_word = |text: &str| is_plain(text, MAX_NAME_BYTES, "-");
        let has_namespace = !body["metadata"]["namespace"].is_null() && body["metadata"]["namespace"] != "";
        Ok(Object {
            api_version: field("/apiVersion", |text| is_plain(text, MAX_NAME_BYTES, "-./") && !text.contains(".."))?,
            kind: field("/kind", is_word)?,
            namespace: has_namespace.then(|| field("/metadata/namespace", is_word)).transpose()?,
            // All that Kubernetes asks of a Role's name. The API server knows what other kinds ask.
            name: field("/metadata/name", |text| !["", ".", ".."].contains(&text) && !text.contains(['/', '%']))?,
            body,
        })
    };
    bodies.into_iter().enumerate().map(object).collect()
}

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

fn too_deep() -> String {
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
