//! The configuration directory: which of its policies is for an interface.

use std::collections::BTreeMap;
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

/// The directory's files, parsed.
#[derive(Default)]
pub struct Configuration {
    pub policies: Vec<Input>,
    pub unreadable: Vec<(PathBuf, Error)>,
    /// Why the directory could not be read.
    pub failure: Option<Error>,
}

pub fn look_up(directory: &Path, interface: &str) -> Lookup {
    let may_matter = |text: &str| text.len() <= ALWAYS_PARSED_BYTES || may_spell(text, interface);
    let Configuration { policies, unreadable, failure } = Configuration::read_those(directory, &[], may_matter);
    choose(policies.into_iter(), unreadable, failure, interface)
}

impl Configuration {
    /// A pattern takes the `expected` interfaces even while they are absent.
    pub fn read(directory: &Path, expected: &[String]) -> Self {
        Self::read_those(directory, expected, |_| true)
    }

    fn read_those(directory: &Path, expected: &[String], is_wanted: impl Fn(&str) -> bool) -> Self {
        let mut all = Self::default();
        for path in policy_files(directory).map_err(|error| all.failure = Some(error)).unwrap_or_default() {
            match Source::read(&path, None) {
                Ok(source) => all.policies.extend(is_wanted(&source.text).then(|| Input::expecting(source, expected))),
                Err(error) => all.unreadable.push((path, error)),
            }
        }
        all
    }

    pub fn look_up(&self, interface: &str) -> Lookup {
        let matters = |input: &&Input| !input.is_valid() || input.devices().any(|name| name == interface);
        choose(self.policies.iter().filter(matters).cloned(), self.unreadable.clone(), self.failure.clone(), interface)
    }
}

/// Remembers which file has each interface, to refuse a second.
#[derive(Default)]
pub struct Owners(BTreeMap<String, String>);

impl Owners {
    pub fn claim(&mut self, input: &Input) -> Result<()> {
        let path = &input.source.path;
        input.devices().try_for_each(|name| match self.0.insert(name.clone(), path.clone()) {
            Some(other) if other != *path => {
                let message = format!("both {other} and {path} are for `{name}`");
                Err(Error::new(ErrorKind::Usage, message).fix("give each interface one policy"))
            }
            _ => Ok(()),
        })
    }
}

fn choose(
    inputs: impl Iterator<Item = Input>,
    unreadable: Vec<(PathBuf, Error)>,
    failure: Option<Error>,
    interface: &str,
) -> Lookup {
    let (unusable, warnings) = unreadable.into_iter().map(|(path, error)| (path, Warning::from(error))).unzip();
    let (mut found, mut broken) = (Lookup { policies: Vec::new(), warnings, unusable, failure }, Vec::new());
    for mut input in inputs {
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

/// The hidden files that editors keep are none.
pub fn is_policy_name(path: &Path) -> bool {
    path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
        && path.extension().is_some_and(|extension| extension == "yaml" || extension == "yml")
}

/// Sorted.
pub fn policy_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = match std::fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.during(ErrorKind::Io, || format!("read {}", directory.display()))?,
    };
    let mut files: Vec<PathBuf> = entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| is_policy_name(path))
        // Opening a FIFO would hang, while a dangling link is worth its error.
        .filter(|path| path.is_file() || !path.exists())
        .collect();
    files.sort();
    Ok(files)
}
