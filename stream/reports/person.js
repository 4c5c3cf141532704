// The dashboard's user panel: search, recent events and predictions for one user. Requires dom.js and charts.js.
"use strict";

/**
 * @typedef {Object} UserSelection It is stored in the URL fragment, so that it persists across reloads.
 * @property {string} [user] The id of the selected user.
 * @property {string} [at] The time of day to predict for, as HH:MM. The default is the current time.
 */

const MAX_HIT_RANK = 5;

/**
 * Read the selection from the URL fragment.
 * @returns {UserSelection}
 */
function getUserSelection() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/**
 * Return the URL fragment for the current selection with `changes` applied. Empty values are omitted.
 * @param {UserSelection} changes
 * @returns {string}
 */
function buildSelectionFragment(changes) {
  const entries = Object.entries({ ...getUserSelection(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

/**
 * Apply `changes` to the selection, which triggers a `hashchange` event.
 * @param {UserSelection} changes
 */
function updateUserSelection(changes) {
  location.hash = buildSelectionFragment(changes);
}

/**
 * Format a user's local time as a weekday and time of day, such as "Mon 08:30".
 * @param {number} localTimestamp Unix time in seconds, plus the user's UTC offset.
 * @returns {string}
 */
function formatLocalTime(localTimestamp) {
  return new Date(localTimestamp * 1000).toUTCString().replace(/,.*(\d\d:\d\d):.*/, " $1");
}

/**
 * Create the row for one signal, or for one event with the prediction that preceded it.
 * @param {{clock: number, item: string, signal: ?string, rank: ?number, predicted: ?string[]}} activity
 * @returns {HTMLDivElement}
 */
function createActivityRow({ clock: localTimestamp, item, signal, rank, predicted: predictedItems }) {
  const timeCell = createSpan("muted", formatLocalTime(localTimestamp));
  if (signal) {
    const description = item ? `signal: ${signal} for ${item}` : `signal: ${signal}`;
    return createElement("div", { class: "event signal" }, timeCell, createSpan("signal-description", description));
  }

  const row = createElement("div", { class: "event" }, timeCell, createSpan("opened", item));
  if (!predictedItems) {
    row.append(createSpan("ranking muted", "Its list was not kept."));
    return row;
  }
  const chips = predictedItems.map(name => createSpan(name === item ? "chip hit" : "chip", name));
  const isHit = rank > 0 && rank <= MAX_HIT_RANK;
  const outcome = isHit ? "hit" : "miss";
  row.append(
    chips.length ? createSpan("ranking", ...chips) : createSpan("ranking", "an empty list"),
    createSpan(isHit ? "result good" : "result bad", rank ? `${outcome}, rank ${rank}` : outcome),
  );
  return row;
}

/**
 * Create the row for one predicted item, with a bar proportional to its score.
 * @param {[string, number, string[]]} prediction The item, its score and its explanations.
 * @param {number} topScore The score of the first item, whose bar has the full width.
 * @param {boolean} isProbability Whether to format the score as a percentage.
 * @returns {HTMLDivElement}
 */
function createPredictionRow([item, score, explanations], topScore, isProbability) {
  const bar = createElement("div", { class: "bar", style: `width: ${100 * score / topScore || 0}%` });
  return createElement(
    "div",
    { class: "next" },
    createSpan("", item),
    createSpan("track", bar),
    createSpan("result", isProbability ? `${(100 * score).toFixed(1)}%` : formatNumber(score)),
    createElement("small", {}, explanations.join(", ")),
  );
}

/**
 * Draw the selected user's recent events and current predictions.
 * @param {{user: ?string, person: ?Object}} userData The `people` field of live.json.
 * @param {boolean} scoresAreProbabilities
 */
function drawSelectedUser({ user: userId, person: activity }, scoresAreProbabilities) {
  patchChildren(getElement("user"), userId || "nobody");
  if (!activity) {
    const message = userId ? "This process holds no such user." : "No user yet.";
    patchChildren(getElement("events"), createElement("p", {}, message));
    patchChildren(getElement("when"), "Predicted next");
    patchChildren(getElement("next"));
    return;
  }

  const headerRow = createElement(
    "div",
    { class: "event column-headers" },
    createSpan("", "their clock"),
    createSpan("opened", "opened"),
    createSpan("ranking", "the top five before it"),
  );
  patchChildren(getElement("events"), headerRow, ...activity.rows.map(createActivityRow));
  patchChildren(getElement("when"), `If asked on ${formatLocalTime(activity.clock)}, their clock`);

  const predictions = activity.next ?? [];
  const topScore = predictions[0]?.[1];
  const rows = predictions.map(prediction => createPredictionRow(prediction, topScore, scoresAreProbabilities));
  patchChildren(getElement("next"), ...rows);
}

/**
 * Draw a link for each of `userIds`, or nothing if the search box is empty.
 * @param {string[]} userIds The ids that match the search text.
 */
function drawSearchResults(userIds) {
  const container = getElement("found");
  if (!getElement("find").value) {
    patchChildren(container);
  } else if (!userIds.length) {
    patchChildren(container, createSpan("muted", "Nobody's id has that in it."));
  } else {
    const links = userIds.map(userId =>
      createElement("a", { class: "chip", href: buildSelectionFragment({ user: userId }) }, userId));
    patchChildren(container, ...links);
  }
}

/**
 * Draw the user panel, or the reason why access to user data is denied.
 * @param {?Object} userData The `people` field of live.json. It is null if the server does not track user activity.
 * @param {boolean} scoresAreProbabilities
 */
function drawUserPanel(userData, scoresAreProbabilities) {
  getElement("access-denied").hidden = !userData?.refused;
  getElement("following").hidden = !userData?.found;
  if (userData?.refused) {
    getElement("login").hidden = !userData.needs_token;
    const message = userData.needs_token
      ? "To see users, give this process's NEXTAPP_TOKEN."
      : `Not shown: ${userData.refused}.`;
    patchChildren(getElement("access-denied-reason"), message);
  }
  if (!userData?.found) return;

  if (!getUserSelection().user && userData.user) {
    // Store the server's default user, so that the selection does not change on later polls.
    history.replaceState(null, "", buildSelectionFragment({ user: userData.user }));
  }
  drawSearchResults(userData.found);
  drawSelectedUser(userData, scoresAreProbabilities);
}

/**
 * Connect the inputs of the user panel to the selection.
 * @param {function(): void} onChange Called when the selection, the search text or the token changes.
 */
function addUserPanelListeners(onChange) {
  const timeInput = getElement("at");
  const searchInput = getElement("find");

  timeInput.value = getUserSelection().at ?? "";
  timeInput.addEventListener("input", () => updateUserSelection({ at: timeInput.value }));
  getElement("now").addEventListener("click", () => {
    timeInput.value = "";
    updateUserSelection({ at: "" });
  });

  searchInput.addEventListener("input", onChange);
  getElement("search").addEventListener("submit", event => {
    event.preventDefault();
    // The displayed results may belong to an earlier search text, so the first one is used only if it matches.
    const firstResult = getElement("found").querySelector("a")?.text;
    const isMatch = firstResult?.toLowerCase().includes(searchInput.value.toLowerCase());
    updateUserSelection({ user: isMatch ? firstResult : searchInput.value });
  });

  getElement("login").addEventListener("submit", event => {
    event.preventDefault();
    sessionStorage.token = getElement("token").value;
    onChange();
  });

  addEventListener("hashchange", () => {
    // Setting the value while the input has focus would interrupt typing.
    if (document.activeElement !== timeInput) timeInput.value = getUserSelection().at ?? "";
    onChange();
  });
}
