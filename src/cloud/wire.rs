//! The encodings that the clouds share.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_model::{Instance, JoinConfig, text};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use roxmltree::Node;
use serde::de::DeserializeOwned;
use serde_json::Value;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const MAX_PAGES: usize = 20;
const MAX_ITEMS: usize = 20_000;

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // serde's error could quote a credential.
    serde_json::from_slice(bytes).map_err(|error| anyhow!("the reply is not as expected, at column {}", error.column()))
}

/// A text in a small JSON object.
pub fn field(json: &[u8], name: &str) -> Result<String> {
    let text = from_json::<Value>(json)?[name].as_str().map(Into::into);
    text.with_context(|| format!("the reply is not as expected: it lacks {name}"))
}

pub fn from_base64(reply: &[u8]) -> Result<Vec<u8>> {
    text::from_base64(reply).context("the reply is not base64")
}

pub fn query(pairs: &[(&str, &str)]) -> String {
    let pairs = pairs.iter().map(|(name, value)| format!("{name}={}", escape(value)));
    pairs.collect::<Vec<_>>().join("&")
}

pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// The elements at a path of names below `node`.
pub fn elements<'a, 'text>(node: Node<'a, 'text>, path: &[&str]) -> Vec<Node<'a, 'text>> {
    path.iter().fold(vec![node], |nodes, name| {
        nodes.iter().flat_map(|node| node.children()).filter(|child| child.tag_name().name() == *name).collect()
    })
}

pub fn text_at<'a>(node: Node<'a, '_>, path: &[&str]) -> Option<&'a str> {
    elements(node, path).first()?.text().map(str::trim).filter(|text| !text.is_empty())
}

/// Every item of a list. `page` takes the mark of the page to get, and returns its items and the next mark.
pub async fn all_pages<T, F>(page: impl Fn(Option<String>) -> F) -> Result<Vec<T>>
where
    F: Future<Output = Result<(Vec<T>, Option<String>)>>,
{
    let (mut items, mut mark) = (Vec::new(), None);
    for _ in 0..MAX_PAGES {
        let (more, next) = page(mark).await?;
        items.extend(more);
        ensure!(items.len() <= MAX_ITEMS, "the list has more than {MAX_ITEMS} items");
        mark = next.filter(|next| !next.is_empty());
        if mark.is_none() {
            return Ok(items);
        }
    }
    bail!("the list has more than {MAX_PAGES} pages")
}

/// Those that another machine could have, each once, and no more than a node would dial.
pub fn dialable(mut addresses: Vec<Ipv4Addr>) -> Vec<Ipv4Addr> {
    addresses.retain(|address| Instance::could_have(*address));
    addresses.sort();
    addresses.dedup();
    addresses.truncate(JoinConfig::MAX_ENDPOINTS);
    addresses
}
