//! A command for the app's container: a program and its arguments, which no shell reads.

use super::error::ConfigError;

/// As JSON. It has to fit into the resident's pipe with room to spare.
const MAX_BYTES: usize = 16 * 1024;

/// Reads a JSON array, as in a Dockerfile's exec form.
pub fn parse(json: &str) -> Result<Vec<String>, ConfigError> {
    let words: Vec<String> = serde_json::from_str(json).unwrap_or_default();
    validate(&words).map(|()| words)
}

pub fn validate(words: &[String]) -> Result<(), ConfigError> {
    if words.first().is_none_or(String::is_empty) || words.iter().any(|word| word.contains('\0')) {
        return Err(ConfigError::Expected(
            r#"a JSON array of strings, such as ["pg_isready", "-q"]"#,
        ));
    }
    let fits = serde_json::to_string(words).is_ok_and(|json| json.len() <= MAX_BYTES);
    fits.then_some(())
        .ok_or(ConfigError::Expected("a command of at most 16 KiB; put the rest in a script"))
}

/// Mirrors `Expand` in third_party/forked/golang/expansion/expand.go: `$(NAME)` becomes the value
/// of that variable, and stays if there is none. `$$` becomes `dollar`.
pub fn expand(word: &str, dollar: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    let (mut expanded, mut rest) = (String::new(), word);
    while let Some((before, after)) = rest.split_once('$') {
        let reference = after.strip_prefix('(').and_then(|inside| inside.split_once(')'));
        let (text, next) = match (after.strip_prefix('$'), reference) {
            (Some(next), _) => (dollar.into(), next),
            (_, Some((name, next))) => {
                (value_of(name).unwrap_or_else(|| format!("$({name})")), next)
            }
            _ => ("$".into(), after),
        };
        expanded.extend([before, &text]);
        rest = next;
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_expanded_as_by_the_kubelet() {
        for (word, expanded) in [
            ("a$(A)b$(A)", "a1b1"),
            ("$$(A) $$$(A) $$$$", "$(A) $1 $$"),
            ("$(B) $(echo $$) $()", "$(B) $(echo $$) $()"),
            ("$A ${A} $é $(A $", "$A ${A} $é $(A $"),
            ("$($(A))", "$($(A))"),
        ] {
            assert_eq!(expand(word, "$", |name| (name == "A").then(|| "1".into())), expanded);
        }
    }
}
