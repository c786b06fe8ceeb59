//! Records that a release wrote must open in every later one. Never regenerate these: when the
//! format changes, add a directory for the new version.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use qosctl::journal::Journal;
use serde_json::{Value, json};

const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/change/state-v1");

fn journal_with_fixtures(root: &Path) -> Journal {
    let journal = Journal::at(root);
    // The directory's name depends on the namespace that the test runs in.
    journal.set_swept(&Default::default());
    let directory = fs::read_dir(root).unwrap().next().unwrap().unwrap().path();
    for fixture in fs::read_dir(VERSION_1).unwrap().flatten() {
        fs::copy(fixture.path(), directory.join(fixture.file_name())).unwrap();
    }
    journal
}

/// `read` may have fields that `stored` lacks.
fn assert_holds(read: &Value, stored: &Value, path: &str) {
    match stored {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, field)| assert_holds(&read[key], field, &format!("{path}.{key}")));
        }
        Value::Array(items) => {
            assert_eq!(read.as_array().map(Vec::len), Some(items.len()), "{path}");
            items.iter().zip(0..).for_each(|(item, at)| assert_holds(&read[at], item, &format!("{path}[{at}]")));
        }
        _ => assert_eq!(read, stored, "{path}"),
    }
}

#[test]
fn version_1_opens_whole() {
    let root = tempfile::tempdir().unwrap();
    let journal = journal_with_fixtures(root.path());
    for (file, read) in [
        ("generation-1.json", json!(journal.generation(1).unwrap())),
        ("generation-3.json", json!(journal.generation(3).unwrap())),
        ("pending.json", json!(journal.pending().unwrap().unwrap())),
        ("trial.json", json!(journal.trial().unwrap().unwrap())),
    ] {
        let stored: Value = serde_json::from_slice(&fs::read(Path::new(VERSION_1).join(file)).unwrap()).unwrap();
        assert_eq!(stored["version"], 1);
        assert_holds(&read, &stored["record"], file);
    }
}

#[test]
fn a_version_1_generation_compiles_to_the_classes_and_ids_that_it_had() {
    let root = tempfile::tempdir().unwrap();
    let generation = journal_with_fixtures(root.path()).generation(1).unwrap();
    let deployment = generation.deployment("wan0").unwrap();
    let mut input = deployment.input();
    let compiled = input.compile(&deployment.features, &BTreeMap::new(), &deployment.trees);
    assert!(input.is_valid());
    // Its uploads no longer need marks, and its default class has one for downloads.
    let mut stored = deployment.trees.clone();
    stored[0].classes[0].mark = None;
    stored[1].classes[1].mark = compiled.trees[1].classes[1].mark;
    assert!(compiled.trees.iter().map(|tree| &tree.classes).eq(stored.iter().map(|tree| &tree.classes)));
}
