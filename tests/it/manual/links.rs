//! Links lead somewhere, and every page has one that leads to it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use super::assert_none;
use super::page::{self, Link, Page, root};

#[test]
fn every_link_finds_its_file_heading_and_function() {
    let mut faults = Vec::new();
    for page in page::all() {
        for link in &page.links {
            if let Some(lack) = page.file_of(link).and_then(|file| lack(link, &file)) {
                faults.push(format!("{}: [{}]({}) finds no such {lack}", page.name, link.text, link.target));
            }
        }
    }
    assert_none(&faults);
}

fn lack(link: &Link, file: &Path) -> Option<&'static str> {
    if !file.exists() {
        return Some("file");
    }
    if let Some((_, anchor)) = link.target.split_once('#') {
        let anchors = Page::read(file.to_str().unwrap()).anchors;
        return anchors.iter().all(|known| known != anchor).then_some("heading");
    }
    let start = format!("fn {}(", link.function()?);
    (!fs::read_to_string(file).unwrap().contains(&start)).then_some("function")
}

#[test]
fn every_page_is_within_two_links_of_the_readme() {
    let pages = page::all();
    let place = |page: &Page| root().join(&page.name).canonicalize().unwrap();
    let mut reached = BTreeSet::from([root().join("README.md").canonicalize().unwrap()]);
    for _ in 0..2 {
        let known: Vec<&Page> = pages.iter().filter(|page| reached.contains(&place(page))).collect();
        for page in known {
            reached.extend(page.links.iter().filter_map(|link| page.file_of(link)?.canonicalize().ok()));
        }
    }
    let lost = pages.iter().filter(|page| !reached.contains(&place(page)));
    assert_none(&lost.map(|page| format!("{} is out of reach", page.name)).collect::<Vec<_>>());
}

/// Messages and comments send people to pages by name.
#[test]
fn every_page_that_the_source_names_exists() {
    let mut grep = Command::new("grep");
    grep.args(["-rIoE", r"\bdocs/[a-z/-]+\.md", "src", "proto", "qemu", "mkosi", "scripts", "benches", "docs"]);
    let found = String::from_utf8(grep.current_dir(root()).output().unwrap().stdout).unwrap();
    assert!(found.lines().count() > 10, "{found}");
    let lost = found.lines().filter(|line| !root().join(line.rsplit(':').next().unwrap()).exists());
    assert_none(&lost.map(|line| format!("{line} does not exist")).collect::<Vec<_>>());
}

/// That the tests exist is checked with all other links.
#[test]
fn each_of_the_fifteen_rules_names_a_test() {
    let page = Page::read("docs/security.md");
    for rule in 1..=15 {
        let mut links = page.links.iter().filter(|link| link.section.starts_with(&format!("{rule}-")));
        assert!(links.any(|link| link.function().is_some()), "rule {rule} names no test");
    }
}
