//! The manual against the program.

use std::fs::read_to_string;
use std::process::Command;

use qosctl::matching::Key;
use qosctl::model::{Kind, Role};

use crate::{files, qosctl, root};

#[test]
fn the_command_page_is_generated() {
    let stored = read_to_string(root().join("man/qosctl.8")).unwrap();
    assert!(qosctl("generate man", "").stdout == stored, "run `cargo run -- generate man > man/qosctl.8`");
}

#[test]
#[ignore = "needs mandoc; scripts/test runs it"]
fn the_man_pages_pass_lint() {
    let lint =
        Command::new("mandoc").args(["-T", "lint"]).args(files("man", "5")).args(files("man", "8")).output().unwrap();
    // Whether the pages that ours refer to are installed is no fault of ours.
    let report = String::from_utf8_lossy(&lint.stdout);
    assert!(
        report.lines().all(|line| line.contains("referenced manual not found")) && lint.stderr.is_empty(),
        "{report}"
    );
}

#[test]
fn the_policy_page_has_every_code_parameter_and_match_key() {
    let page = read_to_string(root().join("man/qosctl-policy.5")).unwrap().replace("\\-", "-");
    let source = read_to_string(root().join("src/diagnostic.rs")).unwrap();
    let codes: Vec<u32> =
        source.lines().filter_map(|line| line.split_once(" = ")?.1.strip_suffix(',')?.parse().ok()).collect();
    assert!(codes.len() > 30);
    let parameters = Kind::LEAVES
        .into_iter()
        .flat_map(Kind::params)
        .filter(|param| param.role != Role::Derived)
        .map(|param| param.name().to_string());
    let keys = Key::all().map(|key| format!(" {}", key.name()));
    for word in codes.iter().map(|code| format!("Q{code:03}")).chain(parameters).chain(keys) {
        assert!(page.contains(&word), "qosctl-policy(5) lacks {word}");
    }
}

#[test]
fn every_policy_in_the_docs_is_valid() {
    let blocks = |text: String, start: &str, end: &str| -> Vec<String> {
        text.split(start).skip(1).map(|rest| rest.split(end).next().unwrap().into()).collect()
    };
    let markdown = [files(".", "md"), files("docs", "md")]
        .concat()
        .into_iter()
        .flat_map(|path| blocks(read_to_string(path).unwrap(), "```yaml\n", "```"));
    let roff = files("man", "5")
        .into_iter()
        .flat_map(|path| blocks(read_to_string(path).unwrap().replace("\\-", "-"), ".nf\n", ".fi"));
    let policies: Vec<String> =
        markdown.chain(roff).filter(|block| block.lines().any(|line| line.starts_with("interface:"))).collect();
    assert!(policies.len() >= 2);
    for policy in policies {
        let run = qosctl("check -", &policy);
        assert_eq!(run.code, 0, "{policy}\n{}", run.stderr);
    }
}
