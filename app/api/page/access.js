// The field for an API key, and the banner for a server that does not answer.

import { byId, fill, html, onSubmit } from "./dom.js";
import { apiKey, connection, setApiKey } from "./server.js";

const complain = (text) => fill(byId("key-status"), html("p", { class: "problem", role: "alert" }, text));

/** Calls `retry` when requests that failed may succeed. */
export function watchAccess(retry) {
  byId("key").value = apiKey();
  byId("access").hidden = !apiKey();
  onSubmit(byId("access"), () => {
    const key = byId("key").value.trim();
    // A header cannot hold such a character, and pasting from a document brings them.
    if (/[^ -~]/.test(key)) return complain("That key has a character that is not ASCII: type it again.");
    setApiKey(key);
    fill(byId("key-status"));
    retry();
  });
  connection.addEventListener("unauthorized", () => {
    byId("access").hidden = false;
    complain(apiKey() ? "That key is not valid." : "This server needs an API key.");
  });
  connection.addEventListener("down", () => (byId("offline").hidden = false));
  connection.addEventListener("up", () => {
    byId("offline").hidden = true;
    retry();
  });
}
