//! The owner's manifests, as the JSON that a node gets.

use serde_json::Value;

use super::{Settings, is_plain, yaml};
use crate::Invalid;

const MAX_NAME_BYTES: usize = 253;
const EXTENSIONS: [&str; 3] = [".json", ".yaml", ".yml"];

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
    let unreadable = || Invalid(if json.is_empty() { "its content is missing".into() } else { yaml::too_deep() });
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
