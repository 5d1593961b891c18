import type { Operation } from './history.js';
import type { Request } from './post.js';

export const USERS = ['user-0', 'user-1', 'user-2'];

/** Users share their keys and bodies, so only the scope keeps them apart. */
export function idOf(number: number, kind = 'key'): string {
  return `${USERS[number % USERS.length]}/${kind}-${Math.floor(number / USERS.length)}`;
}

export function sentFor({ id, isStrict }: Pick<Operation, 'id' | 'isStrict'>): Request {
  const [user, key] = id.split('/');
  return {
    path: isStrict ? '/reject' : '/retry',
    key,
    headers: { 'x-user': user },
    body: { key },
  };
}
