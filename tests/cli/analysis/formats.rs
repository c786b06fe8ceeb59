use serde_json::json;

use super::{OFFICE, json};
use crate::{classes, compile, qosctl};

#[test]
fn github_gets_one_escaped_line_for_each_problem() {
    let run = qosctl("check --format github - no,such.yaml", classes(&["name: a, mark: 1, rate: \"5%\\n::stop\""]));
    let lines: Vec<&str> = run.stdout.lines().collect();
    assert_eq!((run.code, run.stderr.as_str(), lines.len()), (2, "", 2), "{lines:?}");
    assert!(
        lines[0].starts_with("::error file=<stdin>,line=5,endLine=5,col=32,endColumn=43,title=qosctl Q006::"),
        "{lines:?}"
    );
    assert!(lines[0].contains("%25%0A::stop") && lines[0].contains("%0Ahelp: "), "{lines:?}");
    assert!(lines[1].starts_with("::error file=no%2Csuch.yaml,title=qosctl::cannot read"), "{lines:?}");
}

#[test]
fn json_has_the_same_diagnostics() {
    assert_eq!(json("check -", OFFICE), json!({ "ok": true, "diagnostics": [] }));
    let hidden = classes(&["name: a, match: [{proto: tcp}]", "name: b, match: [{tcp: syn}]"]);
    insta::assert_snapshot!(qosctl("check --strict --format json -", hidden).stdout);
}

#[test]
fn dot_draws_the_tree_and_quotes_names() {
    let policy = classes(&[
        r#"name: 'a "b" \N &lt;', rate: 1mbit, match: [{dport: 53}]"#,
        "name: guests, per_host: {network: 10.0.8.0/29}",
        "name: lan, separate: true, rate: 1gbit, mark: 1",
    ]);
    insta::assert_snapshot!(compile("dot", policy));
}
