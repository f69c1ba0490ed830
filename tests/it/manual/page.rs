//! A page of the manual, in the parts that can be checked.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
pub struct Page {
    /// From the repository's root.
    pub name: String,
    pub text: String,
    pub blocks: Vec<Block>,
    pub links: Vec<Link>,
    pub anchors: Vec<String>,
    /// What stands between backticks.
    pub spans: Vec<String>,
}

pub struct Block {
    /// What follows the opening fence, such as `sh offline`.
    pub info: String,
    pub text: String,
}

pub struct Link {
    pub text: String,
    pub target: String,
    /// The name of a constant, if the text is its value.
    pub title: String,
    /// The anchor of the heading above it.
    pub section: String,
}

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn all() -> Vec<Page> {
    let mut names = pages_in("docs");
    names.extend(["README.md", "CONTRIBUTING.md"].map(String::from));
    names.sort();
    names.iter().map(|name| Page::read(name)).collect()
}

fn pages_in(folder: &str) -> Vec<String> {
    let mut names = Vec::new();
    for file in fs::read_dir(root().join(folder)).unwrap().map(Result::unwrap) {
        let name = format!("{folder}/{}", file.file_name().display());
        if file.path().is_dir() {
            names.extend(pages_in(&name));
        } else if name.ends_with(".md") {
            names.push(name);
        }
    }
    names
}

impl Page {
    pub fn read(name: &str) -> Self {
        let text = fs::read_to_string(root().join(name)).unwrap();
        let mut page = Self { name: name.into(), text: text.clone(), ..Self::default() };
        // All text so far, and where each element that is still open began in it.
        let (mut seen, mut open) = (String::new(), Vec::new());
        for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
            match event {
                Event::Text(words) => seen.push_str(&words),
                Event::Code(words) => {
                    seen.push_str(&words);
                    page.spans.push(words.to_string());
                }
                Event::Start(tag @ (Tag::Heading { .. } | Tag::Link { .. } | Tag::CodeBlock(_))) => {
                    open.push((tag, seen.len()));
                }
                Event::End(TagEnd::Heading(_) | TagEnd::Link | TagEnd::CodeBlock) => {
                    let (tag, start) = open.pop().unwrap();
                    page.add(tag, seen[start..].to_owned());
                }
                _ => {}
            }
        }
        page
    }

    fn add(&mut self, tag: Tag<'_>, text: String) {
        match tag {
            Tag::Heading { .. } => self.anchors.push(anchor(&text)),
            Tag::Link { dest_url, title, .. } => {
                let section = self.anchors.last().cloned().unwrap_or_default();
                self.links.push(Link { text, target: dest_url.to_string(), title: title.to_string(), section });
            }
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => self.blocks.push(Block { info: info.to_string(), text }),
            _ => {}
        }
    }

    pub fn blocks_in(&self, languages: &[&str]) -> Vec<&Block> {
        let is_wanted = |block: &&Block| languages.contains(&block.info.split(' ').next().unwrap());
        self.blocks.iter().filter(is_wanted).collect()
    }

    /// Its blocks that need no cluster, as one script.
    pub fn offline_script(&self) -> String {
        self.blocks.iter().filter(|block| block.info == "sh offline").map(|block| block.text.as_str()).collect()
    }

    /// The file that a link leads to, unless it leaves the repository.
    pub fn file_of(&self, link: &Link) -> Option<PathBuf> {
        let own = root().join(&self.name);
        match link.target.split('#').next().unwrap() {
            "" => Some(own),
            path if path.contains(':') => None,
            path => Some(own.parent().unwrap().join(path)),
        }
    }
}

impl Link {
    /// A link to a Rust file names a function there if its text is in snake case.
    pub fn function(&self) -> Option<&str> {
        let is_name = self.text.contains('_') && self.text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        (is_name && self.target.ends_with(".rs")).then_some(self.text.as_str())
    }
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let mut anchor = heading.to_lowercase().replace(' ', "-");
    anchor.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
    anchor
}
