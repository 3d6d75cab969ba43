//! Runs the fuzz targets on their seeds and on the inputs that once failed.

use std::path::{Path, PathBuf};

use super::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// The `-max_len` in `fuzz/run`. The fuzzer truncates longer seeds.
const SEED_LEN_MAX: usize = 16_384;

pub(crate) fn times_reached(path: FastPath) -> usize {
    REACHED.with(|counts| counts[path as usize].get())
}

/// The contents of the files under `directory` whose names start with `prefix`, in a stable order.
pub(crate) fn files(directory: &str, prefix: &str) -> Vec<Vec<u8>> {
    let (mut pending, mut found) = (vec![Path::new(ROOT).join(directory)], Vec::<PathBuf>::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|it| it.unwrap().path()));
        } else if path
            .file_name()
            .unwrap()
            .to_string_lossy()
            .starts_with(prefix)
        {
            found.push(path);
        }
    }
    found.sort();
    found
        .iter()
        .map(|path| std::fs::read(path).unwrap())
        .collect()
}

#[test]
fn seeds_reach_every_fast_path() {
    use FastPath::*;
    for binlog in files("tests/corpus", "binlog.0") {
        let seed = &binlog[..binlog.len().min(SEED_LEN_MAX)];
        events(seed);
        rows(seed);
    }
    files("fuzz/seeds", "values")
        .iter()
        .for_each(|seed| values(seed));
    for path in [
        GroupedChecksums,
        BatchInsideTransaction,
        WholeTransaction,
        PlainRows,
        SkippedTransaction,
        PlainTransaction,
        VectorEscape,
        ShortDecimal,
    ] {
        assert!(times_reached(path) > 0, "{path:?}");
    }
}

/// Each file in `fuzz/findings` once failed the target that its name starts with.
#[test]
fn findings_stay_fixed() {
    let targets = [events, rows, values, statements, mysql, canal];
    let names = ["events", "rows", "values", "statements", "mysql", "canal"];
    for (target, name) in targets.into_iter().zip(names) {
        files("fuzz/findings", name)
            .iter()
            .for_each(|input| target(input));
    }
}

#[test]
fn mutated_seeds_never_panic_an_encoder() {
    let (mut random, seeds) = (
        fastrand::Rng::with_seed(1),
        files("tests/corpus", "binlog.0"),
    );
    for _ in 0..100 {
        let seed = &seeds[random.usize(..seeds.len())];
        let mut input = seed[..seed.len().min(SEED_LEN_MAX)].to_vec();
        // The first event after the format description starts with the choice of options.
        let choice_at = MAGIC.len() + event::stated_len(&input[MAGIC.len()..]).unwrap_or(0);
        for at in (choice_at..choice_at + 4).chain([(); 3].map(|()| random.usize(..input.len()))) {
            input
                .get_mut(at)
                .into_iter()
                .for_each(|it| *it = random.u8(..));
        }
        rows(&input);
    }
}
