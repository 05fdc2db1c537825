// The names of scores, and the formats of numbers.

const SCORE_NAMES = {
  aleatoric_variance: "Aleatoric variance",
  bald: "Epistemic (BALD)",
  dropout_off_confidence: "Confidence, no dropout",
  dropout_off_entropy: "Entropy, no dropout",
  error_prob: "Error probability",
  expected_entropy: "Aleatoric entropy",
  pred: "Prediction",
  predictive_entropy: "Total entropy",
  predictive_variance: "Total variance",
  target_prob: "Label probability",
  top_variance: "Top-class variance",
};
const SHORT_SCORE_NAMES = {
  aleatoric_variance: "aleatoric",
  bald: "BALD",
  epistemic_variance: "epistemic",
  error_prob: "p(error)",
  expected_entropy: "aleatoric",
  predictive_entropy: "total",
  predictive_variance: "total",
  target_prob: "p(label)",
};

export function formatScoreName(name) {
  return SCORE_NAMES[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}

export function formatShortScoreName(name) {
  return SHORT_SCORE_NAMES[name] ?? name.replaceAll("_", " ");
}

export function formatNumber(value) {
  if (value === null || value === undefined) {
    return "–";
  }
  const magnitude = Math.abs(value);
  if (magnitude >= 1e6 || (magnitude > 0 && magnitude < 1e-3)) {
    return value.toExponential(1);
  }
  if (Number.isInteger(value) || magnitude >= 100) {
    return value.toFixed(0);
  }
  return value.toPrecision(magnitude < 0.1 ? 2 : 3);
}

export function formatCount(count) {
  return count.toLocaleString("en-US");
}

export function formatSampleCount(count) {
  return `${formatCount(count)} ${count === 1 ? "sample" : "samples"}`;
}

/** Turn "epoch=2-step=300-v1" into "epoch 2, step 300 (v1)". Other names stay as they are. */
export function formatValidationName(name) {
  const match = /^epoch=(\d+)-step=(\d+)(?:-(v\d+))?$/.exec(name);
  if (!match) {
    return name;
  }
  const [, epoch, step, version] = match;
  return `epoch ${epoch}, step ${step}${version ? ` (${version})` : ""}`;
}
