use std::path::{Path, PathBuf};

use super::{Exit, Globals, apply, load, output};
use crate::analyze::{Subject, effects};
use crate::error::Result;
use crate::model::Features;
use crate::plan::{self, Scope};
use crate::report;
use crate::report::diff::{self, Diff, Side};

/// Compare the live system with a policy, or two policies
///
/// With one policy this needs root. With two it needs neither root nor the interface, and also
/// tells the effects: which traffic changes class, and whose rate under full load moves. Exits with
/// 1 if there is a difference.
#[derive(clap::Args)]
pub struct Args {
    /// The policy; with NEW, the old one
    policy: PathBuf,
    /// The new policy
    new: Option<PathBuf>,
    #[command(flatten)]
    presentation: Presentation,
}

#[derive(Default, clap::Args)]
pub struct Presentation {
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Show every change, and the kernel steps
    #[arg(short, long)]
    verbose: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Markdown,
    Json,
}

impl Presentation {
    pub fn is_json(&self) -> bool {
        self.format == Format::Json
    }

    pub fn render(&self, diff: &Diff) -> String {
        match self.format {
            Format::Text => diff::text(diff, self.verbose),
            Format::Markdown => diff::markdown(diff, self.verbose),
            Format::Json => report::json(&diff::json(diff)),
        }
    }

    /// Prints a diff that is not acted on.
    pub(super) fn show(&self, diff: &Diff) -> Result<Exit> {
        output::print(&self.render(diff))?;
        Ok(if diff.is_empty() { Exit::Done } else { Exit::Findings })
    }
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    match &args.new {
        Some(new) => between(&args.policy, new, &args.presentation, globals),
        None => apply::dry_run(std::slice::from_ref(&args.policy), false, &args.presentation, globals),
    }
}

fn between(old: &Path, new: &Path, presentation: &Presentation, globals: &Globals) -> Result<Exit> {
    let mut inputs = [load::input(old, globals)?, load::input(new, globals)?];
    let (features, links) = (Features::default(), load::links());
    let mut old = inputs[0].compile(&features, &links, &[]);
    let mut new = inputs[1].compile(&features, &links, &old.trees);
    // The old policy's warnings are no longer anyone's concern.
    let from = usize::from(inputs[0].is_valid());
    if !load::report_all(&mut inputs[from..]) {
        return Ok(Exit::Refused);
    }

    let [before, after] = [(&inputs[0], &old), (&inputs[1], &new)].map(|(input, compiled)| {
        input.policy.iter().flat_map(|policy| Subject::all(policy, compiled, &links)).collect::<Vec<_>>()
    });
    let effects = effects::between(&before, &after);

    let scope = Scope::of(inputs.iter().flat_map(|input| input.groups.iter().flatten()));
    for name in &scope.interfaces {
        old.state.devices.entry(name.clone()).or_default();
    }
    let observed = scope.overlay(&old.state, &old.state);
    scope.fit(&mut new.state, &observed);
    let plan = plan::plan(&observed, &scope.overlay(&observed, &new.state));
    let diff =
        Diff::new(Side { state: &observed, trees: &old.trees }, Side { state: &new.state, trees: &new.trees }, &plan);
    presentation.show(&Diff { effects: Some(effects), ..diff })
}
