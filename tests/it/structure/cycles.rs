//! The top-level modules of a crate can be read in some order, each after all that it imports.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::Path;

use super::imports::{self, Graph};

#[test]
fn no_modules_import_each_other() {
    let mut found = String::new();
    for name in ["trust", "cairnd", "cairn"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name);
        let graph = imports::graph(&|file| fs::read_to_string(folder.join(file)).ok());
        for cycle in cycles(&graph) {
            found += &format!("in src/{name}: {}", describe(&graph, &cycle));
        }
    }
    assert!(found.is_empty(), "move what both sides need into a module that imports neither:\n{found}");
}

#[test]
fn a_cycle_is_found_however_its_imports_are_spelt() {
    for import in [
        "use crate::a::A;",
        "use super::a;",
        "use crate::{c, a::{self as other, A}};",
        "use super::{Renamed, c::C};",
        "use super::Private;",
        "mod inner { use super::super::a::*; }",
        "fn f() { println!(\"{}\", 1 as crate::a::A); }",
        "#[cfg(test)] use std::{fs, io}; fn f() -> Vec<crate::a::A> {}",
    ] {
        assert_eq!(made_up(import), ["a -> b -> a"], "{import}");
    }
    assert_eq!(made_up("use crate::Context;"), ["a -> b -> lib.rs -> a"]);
}

#[test]
fn tests_comments_texts_and_other_crates_make_no_cycle() {
    for harmless in [
        "use crate::c::C;",
        "use crate::Foreign;",
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(test)] pub(crate) mod absent;",
        "/// See [`crate::a`].\nconst TEXT: &str = \"crate::a::A\";",
        "mod inner { use super::a; }",
        "use other::a::A;",
    ] {
        assert_eq!(made_up(harmless), [""; 0], "{harmless}");
    }
}

#[test]
fn the_message_names_each_import_of_the_cycle() {
    let graph = graph_with("use crate::Renamed;");
    let said = describe(&graph, &cycles(&graph)[0]);
    assert_eq!(said, "a -> b -> a\n    a/deep.rs names `b`\n    b.rs names `Renamed`\n");
}

fn made_up(b: &str) -> Vec<String> {
    cycles(&graph_with(b)).iter().map(|cycle| cycle.join(" -> ")).collect()
}

/// A crate whose root calls `a`, which imports `b`, which has this text.
fn graph_with(b: &str) -> Graph {
    let root = "mod a; mod b; mod c; pub use a::A as Renamed; use self::a::{Private}; pub use other::Foreign;
        pub struct Context; fn run(b: u8) { a::run(b) }";
    let files =
        [("lib.rs", root), ("a/mod.rs", "mod deep;"), ("a/deep.rs", "use super::super::b;"), ("b.rs", b), ("c.rs", "")];
    imports::graph(&|file| BTreeMap::from(files).get(file).map(ToString::to_string))
}

/// Short cycles, until every module that is on any is on one of them. Each ends with the module that it begins with.
fn cycles(graph: &Graph) -> Vec<Vec<&str>> {
    let mut found: Vec<Vec<&str>> = Vec::new();
    for module in graph.keys() {
        if !found.iter().flatten().any(|named| named == module) {
            found.extend(shortest_way_back(graph, module));
        }
    }
    found
}

fn shortest_way_back<'a>(graph: &'a Graph, start: &'a str) -> Option<Vec<&'a str>> {
    let mut ways = VecDeque::from([vec![start]]);
    let mut reached = Vec::new();
    while let Some(way) = ways.pop_front() {
        for next in graph.get(*way.last()?).into_iter().flat_map(BTreeMap::keys) {
            let longer = [way.as_slice(), &[next.as_str()]].concat();
            if next == start {
                return Some(longer);
            }
            if !reached.contains(&next) {
                reached.push(next);
                ways.push_back(longer);
            }
        }
    }
    None
}

fn describe(graph: &Graph, cycle: &[&str]) -> String {
    let places: String = cycle.windows(2).map(|pair| format!("    {}\n", graph[pair[0]][pair[1]])).collect();
    format!("{}\n{places}", cycle.join(" -> "))
}
