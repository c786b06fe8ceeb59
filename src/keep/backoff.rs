//! When to stop fighting something that keeps undoing repairs. Times are milliseconds.

const WINDOW: u64 = 60_000;
const MOST_IN_A_WINDOW: usize = 6;
const PAUSES: std::ops::RangeInclusive<u64> = 15_000..=600_000;

#[derive(Default)]
pub struct Backoff {
    recent: Vec<u64>,
    pause: u64,
    /// No repair is made before this.
    pub until: u64,
}

impl Backoff {
    /// Notes a repair, and returns the pause that must follow it, if any.
    pub fn strike(&mut self, now: u64) -> Option<u64> {
        if now > self.until + WINDOW {
            self.pause = 0;
        }
        self.recent.retain(|then| now - then < WINDOW);
        self.recent.push(now);
        (self.pause > 0 || self.recent.len() >= MOST_IN_A_WINDOW).then(|| {
            self.pause = (2 * self.pause).clamp(*PAUSES.start(), *PAUSES.end());
            self.until = now + self.pause;
            self.pause
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fight_slows_down_and_peace_is_soon_remembered() {
        let (mut backoff, mut now, mut pauses) = (Backoff::default(), 1000, Vec::new());
        while pauses.len() < 13 {
            pauses.push(backoff.strike(now).unwrap_or(0) / 1000);
            now = backoff.until.max(now + 500);
        }
        assert_eq!(pauses, [0, 0, 0, 0, 0, 15, 30, 60, 120, 240, 480, 600, 600]);
        assert_eq!(backoff.strike(now + WINDOW + 1), None);
    }

    #[test]
    fn a_reload_every_quarter_minute_is_no_fight() {
        let mut backoff = Backoff::default();
        assert!((1..1000).all(|number| backoff.strike(number * 15_000).is_none()));
    }
}
