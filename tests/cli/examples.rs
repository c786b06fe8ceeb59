//! What each example compiles to.

use crate::{compile, files};

#[test]
fn each_example_compiles_as_before() {
    let examples = files("examples", "yaml");
    assert!(examples.len() >= 5);
    for path in examples {
        let policy = std::fs::read_to_string(&path).unwrap();
        let sections = ["tree", "tc", "iptables", "ip6tables", "nft"]
            .map(|format| format!("== {format} ==\n{}", compile(format, &policy)));
        insta::assert_snapshot!(path.file_stem().unwrap().to_str().unwrap(), sections.join("\n"));
    }
}

#[test]
fn json_keeps_its_fields() {
    insta::assert_snapshot!(compile("json", include_str!("../../examples/first-contact.yaml")));
}
