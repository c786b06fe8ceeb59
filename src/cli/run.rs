use super::{Exit, Globals, hook, load, output};
use crate::error::{Error, ErrorKind, Result};
use crate::follow::{self, News};
use crate::journal::Journal;
use crate::model::names;
use crate::system::signals;

/// Apply the configuration directory, and keep rates at what each line carries
///
/// It stays in the foreground until SIGTERM or SIGINT. Each applied policy that has `adapt` is
/// followed, whoever applied it. On exit the shaping stays, and a link that adapted returns to its `start`.
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args, globals: &Globals) -> Result<Exit> {
    if globals.interface.is_some() {
        return Err(Error::new(ErrorKind::Usage, "`run` goes by the interface that each policy names")
            .fix("leave --interface out"));
    }
    let stop = signals::stop_flag();
    for name in load::links().into_keys().filter(|name| !names::is_ifb(name)) {
        hook::serve_up(name, globals);
    }
    follow::follow(&Journal::at(&globals.state_dir), &stop, &tell)?;
    Ok(Exit::Done)
}

fn tell(news: News) {
    match news {
        News::Note(text) => output::note(&format!("{text}\n")),
        News::Warning(warning) => output::warn(warning),
    }
}
