//! Which of a crate's top-level modules import which, read from the tokens of its source.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::TokenTree::{Group, Ident, Punct};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The module of the items that the crate's root defines itself.
pub const ROOT: &str = "lib.rs";

/// For each module the others that it imports, each with one place where it does.
pub type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// `read` gives the text of a file in the crate's folder, if there is one.
pub fn graph(read: &dyn Fn(&str) -> Option<String>) -> Graph {
    let mut found = Found { read, modules: BTreeSet::new(), imported: BTreeMap::new(), uses: Vec::new() };
    found.scan_file(ROOT, &[]);

    let mut graph = Graph::new();
    for Use { module, name, file } in &found.uses {
        let Some(owner) = found.owner(name).filter(|owner| owner != module) else { continue };
        graph.entry(module.clone()).or_default().entry(owner).or_insert(format!("{file} names `{name}`"));
    }
    graph
}

struct Found<'a> {
    read: &'a dyn Fn(&str) -> Option<String>,
    modules: BTreeSet<String>,
    /// Each name that the root imports or re-exports, with the start of its path.
    imported: BTreeMap<String, String>,
    uses: Vec<Use>,
}

/// Code of a top-level module names something that is in the crate's root.
struct Use {
    module: String,
    name: String,
    file: String,
}

impl Found<'_> {
    /// The module that defines a name of the root. `None` if another crate does.
    fn owner(&self, name: &str) -> Option<String> {
        if self.modules.contains(name) {
            return Some(name.into());
        }
        match self.imported.get(name) {
            Some(start) => self.modules.get(start).cloned(),
            None => Some(ROOT.into()),
        }
    }

    fn scan_file(&mut self, file: &str, module: &[String]) {
        let text = (self.read)(file).unwrap_or_else(|| panic!("there is no {file}"));
        self.scan(text.parse().unwrap(), file, module);
    }

    fn scan(&mut self, stream: TokenStream, file: &str, module: &[String]) {
        let tokens: Vec<TokenTree> = stream.into_iter().collect();
        let mut rest = tokens.as_slice();
        while let [first, after @ ..] = rest {
            rest = match rest {
                [Punct(_), Group(attribute), ..] if is_for_tests(attribute) => after_item(after),
                [Ident(word), Ident(name), body, after @ ..] if word == "mod" => {
                    self.scan_module(name.to_string(), body, file, module);
                    after
                }
                [Ident(word), ..] if word == "use" && module.is_empty() => {
                    self.import_into_root(after);
                    after_item(after)
                }
                [Ident(_), ..] => {
                    let (paths, after) = paths(rest);
                    paths.iter().for_each(|path| self.note(path, file, module));
                    after
                }
                _ => {
                    if let Group(group) = first {
                        self.scan(group.stream(), file, module);
                    }
                    after
                }
            };
        }
    }

    fn scan_module(&mut self, name: String, body: &TokenTree, file: &str, parent: &[String]) {
        let module = [parent, &[name]].concat();
        self.modules.insert(module[0].clone());
        if let Group(inline) = body {
            return self.scan(inline.stream(), file, &module);
        }
        let flat = format!("{}.rs", module.join("/"));
        let file = if (self.read)(&flat).is_some() { flat } else { format!("{}/mod.rs", module.join("/")) };
        self.scan_file(&file, &module);
    }

    fn import_into_root(&mut self, tree: &[TokenTree]) {
        for mut path in paths(tree).0 {
            path.retain(|word| word != "self" && word != "crate");
            let (Some(start), Some(name)) = (path.first(), path.last()) else { continue };
            assert!(name != "*", "{ROOT} imports all of {start}; list the names, so that their module is known");
            self.imported.insert(name.clone(), start.clone());
        }
    }

    fn note(&mut self, path: &[String], file: &str, module: &[String]) {
        let climbed = path.iter().take_while(|word| *word == "super").count();
        let name = match path {
            [start, name, ..] if start == "crate" => Some(name),
            // In the root, a lone word may be a variable that is called like a module.
            [word] if module.is_empty() && !self.imported.contains_key(word) => None,
            _ if climbed == module.len() => path.get(climbed),
            _ => None,
        };
        let module = module.first().map_or(ROOT, String::as_str);
        self.uses.extend(name.map(|name| Use { module: module.into(), name: name.clone(), file: file.into() }));
    }
}

fn is_for_tests(attribute: &proc_macro2::Group) -> bool {
    attribute.delimiter() == Delimiter::Bracket && attribute.stream().to_string().replace(' ', "") == "cfg(test)"
}

/// What follows the item that these tokens begin with.
fn after_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let is_last = |token: &TokenTree| match token {
        Punct(mark) => mark.as_char() == ';',
        Group(group) => group.delimiter() == Delimiter::Brace,
        _ => false,
    };
    tokens.iter().position(is_last).map_or(&[], |last| &tokens[last + 1..])
}

/// Each path of a tree such as `a::{b, c::d as e}`, and the tokens after it. A new name is a path's last word.
fn paths(tokens: &[TokenTree]) -> (Vec<Vec<String>>, &[TokenTree]) {
    match tokens {
        [Ident(word), Punct(one), Punct(two), tail @ ..] if [one, two].map(|mark| mark.as_char()) == [':'; 2] => {
            let (mut paths, after) = paths(tail);
            paths.iter_mut().for_each(|path| path.insert(0, word.to_string()));
            (paths, after)
        }
        [Group(group), after @ ..] if group.delimiter() == Delimiter::Brace => {
            let inside: Vec<TokenTree> = group.stream().into_iter().collect();
            let branches = inside.split(|token| matches!(token, Punct(mark) if mark.as_char() == ','));
            (branches.filter(|branch| !branch.is_empty()).flat_map(|branch| paths(branch).0).collect(), after)
        }
        // What follows `as` may be a type with a path of its own, so it is left to be read.
        [Ident(word), Ident(keyword), Ident(name), ..] if keyword == "as" => {
            (vec![vec![word.to_string(), name.to_string()]], &tokens[1..])
        }
        [Ident(word), after @ ..] => (vec![vec![word.to_string()]], after),
        [Punct(mark), after @ ..] if mark.as_char() == '*' => (vec![vec!["*".into()]], after),
        _ => (vec![Vec::new()], tokens),
    }
}
