//! The configuration directory: which of its policies is for an interface.

use std::io;
use std::path::{Path, PathBuf};

use crate::bindings::Resolver;
use crate::error::{During, Error, ErrorKind, Result, Warning};
use crate::matching::{Names, interfaces};
use crate::source::{Input, Source};

/// Every interface event reads the directory, so a longer text is parsed only if it could matter.
const ALWAYS_PARSED_BYTES: usize = 8192;
/// In such a text, only so many words after `interface` are tried as alternative names.
const MOST_WORDS: usize = 32;

#[derive(Clone, Default)]
pub struct Lookup {
    /// Cut down to the interface's own group. They may have errors, and more than one is an error.
    pub policies: Vec<Input>,
    /// About the files that were passed over as broken.
    pub warnings: Vec<Warning>,
    /// Files that are too broken to tell which interfaces they are for.
    pub unusable: Vec<PathBuf>,
    /// Why the directory could not be read.
    pub failure: Option<Error>,
}

pub fn look_up(directory: &Path, interface: &str) -> Lookup {
    let mut found = Lookup::default();
    let mut broken = Vec::new();
    for path in policy_files(directory).map_err(|error| found.failure = Some(error)).unwrap_or_default() {
        let source = match Source::read(&path, None) {
            Ok(source) if source.text.len() > ALWAYS_PARSED_BYTES && !may_spell(&source.text, interface) => continue,
            Ok(source) => source,
            Err(error) => {
                found.warnings.push(error.into());
                found.unusable.push(path);
                continue;
            }
        };
        let mut input = Input::new(source);
        if input.via().is_some_and(|via| via == interface) {
            found.policies.push(input);
        } else if input.groups.iter().flatten().any(|name| name == interface) {
            input.groups.retain(|group| group.iter().any(|name| name == interface));
            found.policies.push(input);
        } else if !input.is_valid() {
            broken.push(input);
        }
    }
    for input in broken {
        let is_nameless = input.groups.iter().all(Vec::is_empty);
        if is_nameless && found.policies.is_empty() && words(&input.source.text).any(|word| word == interface) {
            // Too broken to tell, and the likeliest to be this interface's.
            found.policies.push(input);
        } else if is_nameless || !found.policies.is_empty() {
            let path = &input.source.path;
            found.warnings.push(Warning::new(format!("{path} has errors")).fix("`qosctl check` shows them"));
            found.unusable.extend(is_nameless.then(|| path.into()));
        }
    }
    found
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",:[]{}\"'".contains(c)).filter(|word| !word.is_empty())
}

/// Quoted YAML can write a name with escapes, and a device can have other names or fit a pattern.
fn may_spell(text: &str, name: &str) -> bool {
    let is_other_name = |word: &str| {
        interfaces::fits(word, name) || Resolver::default().interface_behind(word).is_some_and(|own| own == name)
    };
    let mut after_key = text.split("interface").skip(1).take(MOST_WORDS).flat_map(|rest| words(rest).take(MOST_WORDS));
    text.contains(name) || text.contains('\\') || name.contains('\'') || after_key.any(is_other_name)
}

/// Sorted, and without the hidden files that editors keep.
fn policy_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = match std::fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.during(ErrorKind::Io, || format!("read {}", directory.display()))?,
    };
    let mut files: Vec<PathBuf> = entries
        .flatten()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "yaml" || extension == "yml"))
        // Opening a FIFO would hang, while a dangling link is worth its error.
        .filter(|path| path.is_file() || !path.exists())
        .collect();
    files.sort();
    Ok(files)
}
