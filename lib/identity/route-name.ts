import { digest } from './fingerprint.js';

/** `POST /orders/:` for `post /orders/:id/`, so that renaming a parameter changes nothing. */
export function routeName(route: string): string {
  const [method = '', ...path] = route.trim().split(/\s+/);
  const segments = path.join(' ').split('/').filter(Boolean);
  return `${method.toUpperCase()} /${segments.join('/').replace(/(?<![\\:])([:*])[\w$]+/g, '$1')}`;
}

/** What an imported key has in the place of a request's fingerprint. */
export function fingerprintOfRoute(route: string): string {
  return digest(`imported for ${routeName(route)}`);
}
