//! A policy's text, where it came from, and what was made of it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::bindings::{Bindings, Resolver};
use crate::compile::{self, Compiled, Extent, Target};
use crate::diagnostic::{Diagnostics, Lines, Severity, Span};
use crate::error::{During, Error, ErrorKind, Result};
use crate::model::{Features, LinkFacts, Tree};
use crate::policy::{self, At, MOST_BYTES, Policy, RateChange};

/// The journal stores this, so that a generation outlives its file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub path: String,
    pub text: Rc<str>,
    /// From `--interface`.
    pub interface: Option<String>,
    /// Those that reading the text has made so far.
    #[serde(default)]
    pub bindings: Bindings,
}

const STANDARD_INPUT: &str = "<stdin>";

impl Source {
    pub fn new(path: &str, text: &str) -> Self {
        Self { path: path.into(), text: text.into(), interface: None, bindings: Bindings::default() }
    }

    /// Whether both were read from one path, for the interfaces that it names.
    pub fn is_same_file(&self, other: &Self) -> bool {
        self.path == other.path
            && self.path != STANDARD_INPUT
            && self.interface.as_ref().or(other.interface.as_ref()).is_none()
    }

    /// Whether both have one text, and the files that it names had one content.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        self.text == other.text && self.bindings.files == other.bindings.files
    }

    pub fn places(&self) -> Places<'_> {
        let directory = Path::new(&self.path).parent().unwrap_or(Path::new(""));
        let named = self.bindings.files.iter().map(|(name, text)| {
            (Span::in_file(name, 0..0).file, (directory.join(name).display().to_string(), Lines::new(text)))
        });
        Places { policy: (self.path.clone(), Lines::new(&self.text)), named: named.collect() }
    }

    /// `-` is standard input.
    pub fn read(path: &Path, interface: Option<&str>) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { STANDARD_INPUT.into() } else { path.display().to_string() };
        let file: Box<dyn Read> = if is_stdin {
            Box::new(std::io::stdin())
        } else {
            Box::new(File::open(path).during(ErrorKind::Io, || format!("read {name}"))?)
        };
        let mut bytes = Vec::new();
        file.take(MOST_BYTES + 1).read_to_end(&mut bytes).during(ErrorKind::Io, || format!("read {name}"))?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err(Error::new(ErrorKind::Usage, format!("{name} is larger than 16 MiB, the limit for a policy"))
                .fix("shorten it with `per_host` or prefixes"));
        }
        let text = std::str::from_utf8(&bytes).map_err(|error| {
            let line = 1 + bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
            Error::new(ErrorKind::Usage, format!("{name}:{line}: the text is not UTF-8")).fix("save the file as UTF-8")
        })?;
        Ok(Self { interface: interface.map(String::from), ..Self::new(&name, text.trim_start_matches('\u{feff}')) })
    }
}

/// Finds a span's file and line.
pub struct Places<'a> {
    policy: (String, Lines<'a>),
    named: BTreeMap<u32, (String, Lines<'a>)>,
}

impl Places<'_> {
    /// The path, and the text.
    pub fn of(&self, span: Span) -> (&str, &Lines<'_>) {
        let (path, lines) = self.named.get(&span.file).unwrap_or(&self.policy);
        (path, lines)
    }
}

/// A source, parsed, with the problems found in it so far.
#[derive(Clone)]
pub struct Input {
    pub source: Source,
    /// May be there in spite of errors; see `policy::parse`.
    pub policy: Option<Policy>,
    /// The groups of interfaces to compile it for.
    pub groups: Vec<Vec<String>>,
    /// Those that have left a shared budget, which keeps its name.
    pub departed: Vec<String>,
    /// Ids to keep in place of the live ones.
    pub earlier: Option<Vec<Tree>>,
    pub problems: Diagnostics,
}

impl Input {
    pub fn new(source: Source) -> Self {
        Self::expecting(source, &[])
    }

    /// As it will be read once those interfaces are back.
    pub fn expecting(mut source: Source, interfaces: &[String]) -> Self {
        let (mut problems, names) = (Diagnostics::default(), Resolver::new(source.bindings, &source.path, interfaces));
        let mut policy = policy::parse(&source.text, &names, compile::scheduler::grammar, &mut problems);
        source.bindings = names.finish();
        if let (Some(policy), Some(name)) = (&mut policy, &source.interface) {
            let span = policy.interfaces.first().map_or(Span::default(), |first| first.span);
            policy.interfaces = vec![At { value: name.clone(), span }];
        }
        Self {
            groups: policy.as_ref().map(Policy::groups).unwrap_or_default(),
            source,
            policy,
            departed: Vec::new(),
            earlier: None,
            problems,
        }
    }

    pub fn is_valid(&self) -> bool {
        self.policy.is_some() && self.problems.errors() == 0
    }

    pub fn via(&self) -> Option<&String> {
        self.policy.as_ref()?.via()
    }

    /// Those whose qdiscs it sets.
    pub fn devices(&self) -> impl Iterator<Item = &String> {
        self.groups.iter().flatten().chain(self.via())
    }

    /// Compiles every group with no help from the kernel. An interface that `links` lacks is
    /// taken to be plain Ethernet.
    pub fn compile(&mut self, features: &Features, links: &BTreeMap<String, LinkFacts>, earlier: &[Tree]) -> Compiled {
        self.compile_all(features, links, earlier, &[])
    }

    /// As its classes are written: a link that adapts is at its `rate`, and not at `start`.
    pub fn compile_for_analysis(&mut self, links: &BTreeMap<String, LinkFacts>) -> Compiled {
        self.compile_all(&Features::default(), links, &[], &self.adapted_to(u64::MAX))
    }

    /// As near to `bits` as each direction that adapts can get.
    fn adapted_to(&self, bits: u64) -> Vec<RateChange> {
        let sections = self.policy.iter().flat_map(|policy| &policy.sections).filter(|section| section.adapt.is_some());
        sections.map(|section| RateChange::adapted(section.direction, bits)).collect()
    }

    fn compile_all(
        &mut self,
        features: &Features,
        links: &BTreeMap<String, LinkFacts>,
        earlier: &[Tree],
        changes: &[RateChange],
    ) -> Compiled {
        let mut all = Compiled::default();
        // With no valid interface, the rest of the policy is still worth checking.
        for group in if self.groups.is_empty() { vec![vec![String::new()]] } else { self.groups.clone() } {
            let links = group
                .iter()
                .chain(self.via())
                .map(|name| (name.clone(), links.get(name).cloned().unwrap_or_default()))
                .collect();
            let name = self.whole_group(&group).join(",");
            let earlier: Vec<Tree> = earlier.iter().filter(|tree| tree.interface == name).cloned().collect();
            let compiled = self.compile_group(&group, &Target { features, links: &links }, &earlier, changes);
            all.marking = compiled.marking;
            all.trees.extend(compiled.trees);
            all.state.absorb(compiled.state);
        }
        all
    }

    /// For those of the group's interfaces that `target` has, with `changes` to the rates.
    pub fn compile_group(
        &mut self,
        group: &[String],
        target: &Target,
        earlier: &[Tree],
        changes: &[RateChange],
    ) -> Compiled {
        let mut problems = std::mem::take(&mut self.problems);
        let compiled = self.compile_part(group, target, earlier, changes, Extent::Whole, &mut problems);
        // `qosctl run` must be able to go all the way down, and up.
        for (key, bits) in [("min", 0), ("rate", u64::MAX)] {
            let ends = self.adapted_to(bits);
            let mut found = Diagnostics::default();
            if !ends.is_empty() && problems.errors() == 0 {
                self.compile_part(group, target, earlier, &[changes, &ends].concat(), Extent::Devices, &mut found);
            }
            for error in found.into_sorted().into_iter().filter(|found| found.severity == Severity::Error) {
                let fix = format!("{}; or change `{key}`", error.fix);
                problems.error(error.code, error.span, format!("at `{key}`, {}", error.message), fix);
            }
        }
        self.problems = problems;
        compiled
    }

    pub fn compile_part(
        &self,
        group: &[String],
        target: &Target,
        earlier: &[Tree],
        changes: &[RateChange],
        extent: Extent,
        problems: &mut Diagnostics,
    ) -> Compiled {
        let Some(mut policy) = self.policy.as_ref().map(Cow::Borrowed) else { return Compiled::default() };
        if !changes.is_empty() {
            policy.to_mut().retune(changes, problems);
        }
        if policy.adapts() {
            policy.to_mut().slow_down(changes);
        }
        let links = group
            .iter()
            .chain(policy.via())
            .filter_map(|name| Some((name.clone(), target.links.get(name)?.clone())))
            .collect();
        let target = Target { links: &links, ..*target };
        compile::compile(&policy, &self.whole_group(group), &target, earlier, extent, problems)
    }

    fn whole_group(&self, members: &[String]) -> Vec<String> {
        let mut group = [members, &self.departed].concat();
        group.sort();
        group
    }
}
