use std::path::{Path, PathBuf};

use super::change::Call;
use super::{Exit, Globals, load, output};
use crate::analyze::{Subject, effects};
use crate::diff::{Diff, Side};
use crate::engine::{Intent, Transition};
use crate::error::Result;
use crate::model::Features;
use crate::plan::Scope;
use crate::report::{self, diff};
use crate::source::Input;

/// Compare the live system with a policy, or two policies
///
/// With one policy, or with none and so the configuration directory, this needs root. With two it
/// needs neither root nor the interface, and also tells the effects: which traffic changes class,
/// and whose rate under full load moves. One of two may be `/dev/null`. Exits with 1 if there is a difference.
#[derive(clap::Args)]
pub struct Args {
    /// The policy; with NEW, the old one
    policy: Option<PathBuf>,
    /// The new policy
    new: Option<PathBuf>,
    #[command(flatten)]
    presentation: Presentation,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Presentation {
    #[arg(long, value_enum, default_value_t)]
    format: DiffFormat,
    /// Show every change, and the kernel steps
    #[arg(short, long)]
    verbose: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum DiffFormat {
    #[default]
    Text,
    Markdown,
    Json,
}

impl Presentation {
    pub fn is_json(&self) -> bool {
        self.format == DiffFormat::Json
    }

    pub fn render(&self, diff: &Diff) -> String {
        match self.format {
            DiffFormat::Text => diff::text(diff, self.verbose),
            DiffFormat::Markdown => diff::markdown(diff, self.verbose),
            DiffFormat::Json => report::json(&diff::json(diff)),
        }
    }

    /// Prints a diff that is not acted on.
    pub(super) fn show(&self, diff: &Diff) -> Result<Exit> {
        output::print(&self.render(diff))?;
        Ok(if diff.is_empty() { Exit::Done } else { Exit::Findings })
    }
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    let intent = match (&args.policy, &args.new) {
        (Some(old), Some(new)) => return between(old, new, &args.presentation, globals),
        (Some(path), None) => Intent::Apply { inputs: vec![load::input(path, globals)?], confirm: None },
        (None, _) => Intent::Reload { inputs: load::configured(globals)?, confirm: None },
    };
    Call { dry_run: true, presentation: args.presentation, ..Call::default() }.make(intent, globals)
}

fn between(old: &Path, new: &Path, presentation: &Presentation, globals: &Globals) -> Result<Exit> {
    let mut inputs = [load::input(old, globals)?, load::input(new, globals)?];
    // `git show` gives an empty text for a file that is new. A new policy that is empty is a mistake.
    let is_no_policy = [inputs[0].source.text.is_empty(), new == Path::new("/dev/null")];
    for (input, _) in inputs.iter_mut().zip(is_no_policy).filter(|(_, is_none)| *is_none) {
        *input = Input { policy: None, groups: Vec::new(), problems: Default::default(), ..input.clone() };
    }
    let (features, links) = (Features::default(), load::links());
    let mut old = inputs[0].compile(&features, &links, &[]);
    let new = inputs[1].compile(&features, &links, &old.trees);
    // The old policy's warnings are no longer anyone's concern.
    let from = usize::from(inputs[0].is_valid());
    if !load::report_all(&mut inputs[from..]) {
        return Ok(Exit::Refused);
    }

    let [before, after] = [(&inputs[0], &old), (&inputs[1], &new)].map(|(input, compiled)| {
        input.policy.iter().flat_map(|policy| Subject::all(policy, compiled, &links)).collect::<Vec<_>>()
    });
    let effects = effects::between(&before, &after);

    let [was, mut is] = inputs.each_ref().map(|input| Scope::of(input.devices()));
    // It goes with its interfaces.
    is.interfaces.extend(
        inputs[0].via().filter(|_| inputs[0].groups.iter().flatten().all(|name| is.interfaces.contains(name))).cloned(),
    );
    for name in was.interfaces.union(&is.interfaces) {
        old.state.devices.entry(name.clone()).or_default();
    }
    let observed = Scope::of(was.interfaces.union(&is.interfaces)).overlay(&old.state, &old.state);
    let dropped = Vec::from_iter(was.interfaces.difference(&is.interfaces).cloned());
    let Transition { scope, wanted, plan, .. } = Transition::new(is, &observed, new.state);
    // A tree that only the dropped interfaces feed stays.
    let before = scope.part_of(&observed);
    let mut diff =
        Diff::new(Side { state: &before, trees: &old.trees }, Side { state: &wanted, trees: &new.trees }, &plan);
    dropped.iter().for_each(|name| diff.note_left_alone(name));
    let files = vec![inputs[usize::from(!is_no_policy[1])].source.path.as_str()];
    presentation.show(&Diff { files, effects: Some(effects), ..diff })
}
