// Creates DOM elements and patches them into the page. Strings always become text nodes, and are never parsed as HTML.
"use strict";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAG_NAMES = ["svg", "g", "path", "line", "text", "circle"];

/**
 * Return the element of the page that has `id`.
 * @param {string} id
 * @returns {HTMLElement}
 */
function getElement(id) {
  return document.getElementById(id);
}

/**
 * Create an HTML or SVG element.
 * @param {string} tagName
 * @param {Object<string, *>} [attributes] An attribute whose value is `false` is omitted.
 * @param {...(Node|string)} children
 * @returns {Element}
 */
function createElement(tagName, attributes = {}, ...children) {
  const element = SVG_TAG_NAMES.includes(tagName)
    ? document.createElementNS(SVG_NAMESPACE, tagName)
    : document.createElement(tagName);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

/**
 * Create a span element.
 * @param {string} className
 * @param {...(Node|string)} children
 * @returns {HTMLSpanElement}
 */
function createSpan(className, ...children) {
  return createElement("span", { class: className }, ...children);
}

/**
 * Make the children of `parent` equal to `children`. Existing nodes are modified in place where possible, which
 * preserves hover, focus, text selection and clicks in progress.
 * @param {Element} parent
 * @param {...(Node|string)} children
 */
function patchChildren(parent, ...children) {
  children.forEach((child, index) => {
    const newNode = child instanceof Node ? child : new Text(child);
    const oldNode = parent.childNodes[index];
    if (oldNode) patchNode(oldNode, newNode);
    else parent.append(newNode);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/**
 * Make `oldNode` equal to `newNode`, or replace it if the two have different node names.
 * @param {Node} oldNode
 * @param {Node} newNode
 */
function patchNode(oldNode, newNode) {
  if (oldNode.nodeName !== newNode.nodeName) {
    oldNode.replaceWith(newNode);
    return;
  }
  if (oldNode instanceof Text) {
    if (oldNode.data !== newNode.data) oldNode.data = newNode.data;
    return;
  }
  for (const name of oldNode.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
  }
  patchChildren(oldNode, ...newNode.childNodes);
}
