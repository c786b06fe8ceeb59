//! A policy's text, where it came from, and what was made of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::compile::{self, Compiled, Machine};
use crate::diagnostic::{Diagnostics, Span};
use crate::error::{During, Error, Result};
use crate::model::{Features, LinkFacts, Tree};
use crate::policy::{self, At, MOST_BYTES, Policy};
use crate::system::names::HostNames;

/// The journal stores this, so that a generation outlives its file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub path: String,
    pub text: Rc<str>,
    /// From `--interface`.
    pub interface: Option<String>,
}

impl Source {
    /// `-` is standard input.
    pub fn read(path: &Path, interface: Option<&str>) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "<stdin>".into() } else { path.display().to_string() };
        let file: Box<dyn Read> = if is_stdin {
            Box::new(std::io::stdin())
        } else {
            Box::new(File::open(path).during(|| format!("read {name}"))?)
        };
        let mut bytes = Vec::new();
        file.take(MOST_BYTES + 1).read_to_end(&mut bytes).during(|| format!("read {name}"))?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err(Error::new(format!("{name} is larger than 16 MiB, the limit for a policy"))
                .fix("shorten it with `per_host` or prefixes"));
        }
        let text = std::str::from_utf8(&bytes).map_err(|error| {
            let line = 1 + bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
            Error::new(format!("{name}:{line}: the text is not UTF-8")).fix("save the file as UTF-8")
        })?;
        Ok(Self {
            path: name,
            text: text.trim_start_matches('\u{feff}').into(),
            interface: interface.map(String::from),
        })
    }
}

/// A source, parsed, with the problems found in it so far.
pub struct Input {
    pub source: Source,
    /// May be there in spite of errors; see `policy::parse`.
    pub policy: Option<Policy>,
    /// The groups of interfaces to compile it for.
    pub groups: Vec<Vec<String>>,
    /// Ids to keep in place of the live ones.
    pub earlier: Option<Vec<Tree>>,
    pub problems: Diagnostics,
}

impl Input {
    pub fn new(source: Source) -> Self {
        let mut problems = Diagnostics::default();
        let mut policy = policy::parse(&source.text, &HostNames::default(), compile::scheduler::grammar, &mut problems);
        if let (Some(policy), Some(name)) = (&mut policy, &source.interface) {
            let span = policy.interfaces.first().map_or(Span::default(), |first| first.span);
            policy.interfaces = vec![At { value: name.clone(), span }];
        }
        Self {
            groups: policy.as_ref().map(Policy::groups).unwrap_or_default(),
            source,
            policy,
            earlier: None,
            problems,
        }
    }

    pub fn is_valid(&self) -> bool {
        self.policy.is_some() && self.problems.errors() == 0
    }

    /// Compiles every group with no help from the kernel. An interface that `links` lacks is
    /// taken to be plain Ethernet.
    pub fn compile(&mut self, features: &Features, links: &BTreeMap<String, LinkFacts>, earlier: &[Tree]) -> Compiled {
        let mut all = Compiled::default();
        let Some(policy) = &self.policy else { return all };
        // With no valid interface, the rest of the policy is still worth checking.
        let nameless = [vec![String::new()]];
        for group in if self.groups.is_empty() { &nameless[..] } else { &self.groups } {
            let links = group.iter().map(|name| (name.clone(), links.get(name).copied().unwrap_or_default())).collect();
            let earlier: Vec<Tree> = earlier.iter().filter(|tree| tree.interface == group.join(",")).cloned().collect();
            let compiled =
                compile::compile(policy, group, &Machine { features, links: &links }, &earlier, &mut self.problems);
            all.trees.extend(compiled.trees);
            all.state.absorb(compiled.state);
        }
        all
    }
}
